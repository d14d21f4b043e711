// One pool as a grid: labelled cells when few blocks are in range, and a dense map when many are.
import { h, put, button, cache, clamp, keep, memo, number, plural, pointIn, visible, zoomOf } from "./dom.js";
import { describeBlock, isSink, requestBlocks, unowned } from "./focus.js";
import { GLYPHS, geometry, painter } from "./map.js";
import { STATUSES } from "./rows.js";

const LABELLED = 64;
const SINK = "Padding is written here. It is never given to a request.";

function cell(store, pool, block, focus, mark, mine) {
  const row = store.table(`blocks/${pool}`).get(block);
  const status = store.rows.codes(pool).status(block);
  const selected = focus.pool === pool && focus.block === block;
  const select = (event) => {
    const offset = event.target.dataset.offset;
    store.select(offset === undefined ? { pool, block } : { pool, block, offset: Number(offset) });
  };
  return h(
    "div",
    {
      class: ["kv-cell", selected && "kv-selected", mine && "kv-mine"],
      "data-block": block,
      "data-status": status,
      "data-mark": mark,
      tip: describeBlock(store, pool, block) + (row?.filled ? `\n${row.pieces.join("").trim()}` : ""),
      onclick: select,
    },
    h(
      "span",
      { class: "kv-cell-head" },
      h("b", null, String(block)),
      h("span", null, row?.flight ? `${GLYPHS[status]} ${row.flight}` : GLYPHS[status]),
      h("span", { class: "kv-refs" }, row?.refs ? `×${row.refs}` : isSink(store, pool, block) && "sink"),
    ),
    h(
      "span",
      // If not all fits, a block that is still filling shows its newest tokens.
      { class: ["kv-cell-text", row?.filled < store.table("pools").get(pool).blockSize && "kv-filling"] },
      !row && status !== "free" && h("i", null, store.link ? "…" : "not saved"),
      row?.flight === "out" && !row.filled && h("i", null, "old KV is leaving"),
      h(
        "span",
        null,
        row?.pieces.map((piece, offset) =>
          h(
            "span",
            { "data-offset": offset, class: selected && focus.offset === offset && "kv-token" },
            visible(piece),
          ),
        ),
      ),
    ),
  );
}

export function poolGrid(store, pool) {
  const { blocks: capacity, blockSize, tier, sink } = store.table("pools").get(pool);
  const range = { first: 0, count: capacity };
  const round = cache();
  let shape, paint;
  let centre = 0;

  function show(middle, count, anchor = 0.5) {
    range.count = clamp(Math.round(count), Math.min(LABELLED, capacity), capacity);
    range.first = clamp(Math.round(middle - range.count * anchor), 0, capacity - range.count);
    store.redraw();
  }
  const zoom = (factor) => () => {
    const inside = centre >= range.first && centre < range.first + range.count;
    show(inside ? centre : range.first + range.count / 2, range.count * factor);
  };
  function under(event) {
    const [x, y] = pointIn(canvas, event);
    const at = Math.floor(y / shape.size) * shape.columns + Math.floor(x / shape.size);
    return Math.min(range.first + at * shape.per, range.first + range.count - 1);
  }

  const totals = h("span", { class: "kv-totals" });
  const span = h("span", { class: "kv-muted" });
  const pan = h("input", {
    type: "range",
    min: 0,
    "aria-label": `First ${pool} block shown`,
    oninput: () => show(pan.valueAsNumber, range.count, 0),
  });
  const zoomer = h(
    "div",
    { class: "kv-zoomer" },
    button("−", "Show more blocks", zoom(4), "zoom-out"),
    button("+", "Show fewer blocks, down to labelled cells (or Ctrl+wheel)", zoom(1 / 4), "zoom-in"),
    span,
    pan,
  );
  const cells = h("div", { class: ["kv-cells", blockSize > 4 && "kv-wordy", blockSize === 1 && "kv-terse"] });
  const canvas = h("canvas", {
    role: "img",
    onclick: (event) => store.select({ pool, block: under(event) }),
    onmousemove: (event) => {
      canvas.dataset.tip = describeBlock(store, pool, under(event));
    },
    onwheel: (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      show(
        under(event),
        range.count * (event.deltaY > 0 ? 2 : 0.5),
        (under(event) - range.first) / range.count,
      );
    },
  });
  const title = h("h5", { tip: `${tier} tier; a block holds ${plural(blockSize, "token")}` }, pool, totals);
  const element = h(
    "div",
    { class: "kv-pool", "data-pool": pool },
    title,
    capacity > LABELLED && zoomer,
    cells,
    canvas,
  );

  const count = memo((known, sinks, ...used) => {
    const counts = [capacity - sinks - used.reduce((a, b) => a + b), ...used];
    const terms = STATUSES.map((status, i) => [
      i ? " + " : `${number(capacity)} = `,
      h("span", { "data-status": status }, `${GLYPHS[status]} ${number(counts[i])} ${status}`),
    ]);
    if (sinks) terms.push([" + ", h("span", { "data-status": "free", tip: SINK }, `${number(sinks)} sink`)]);
    put(
      totals,
      known ? terms : h("i", null, `${plural(capacity, "block")}; the log does not say who holds them`),
    );
    canvas.ariaLabel = `Map of the ${pool} pool: ${totals.textContent}`;
  });
  const frame = memo((first, shown) => {
    const hint = shown <= LABELLED ? "" : "; zoom in for labels";
    put(span, `blocks ${number(first)}–${number(first + shown - 1)}${hint}`);
    Object.assign(pan, { max: capacity - shown, value: first, hidden: shown === capacity });
    canvas.hidden = shown <= LABELLED;
  });
  const reshape = memo((shown) => {
    shape = geometry(element.clientWidth, shown);
    paint = painter(canvas, shape, zoomOf(canvas));
  });
  const repaint = memo((codes, mine, changed, chosen) =>
    paint(codes.array, range, [
      [JSON.parse(mine), "select", 0],
      [JSON.parse(changed), "ink", 1],
      [chosen === undefined ? [] : [chosen], "select", 3],
    ]),
  );
  const label = memo((first, shown, link) => link?.tell({ do: "label", pool, first, count: shown }));

  /** `room` changes whenever the width of the grid may have. */
  function draw(focus, marks, room) {
    const table = store.table(`blocks/${pool}`);
    const chosen = focus.pool === pool ? focus.block : undefined;
    if (chosen !== undefined && centre !== chosen) {
      centre = chosen;
      if (centre < range.first || centre >= range.first + range.count) show(centre, range.count);
    }
    const labelled = range.count <= LABELLED;
    const ahead = !labelled && store.wanted !== undefined && store.overview?.(pool, store.wanted);
    const codes = ahead || store.rows.codes(pool);
    count(
      !unowned(store),
      new Set(sink.filter((block) => !codes.array[block])).size,
      ...codes.totals.subarray(1),
    );
    frame(range.first, range.count);
    canvas.dataset.event = ahead ? store.wanted : store.cursor;

    const [mine, each] = [requestBlocks(store, pool), round()];
    const blocks = labelled ? Array.from({ length: range.count }, (_, i) => range.first + i) : [];
    const drawCell = (block) => {
      const own = [chosen === block && (focus.offset ?? -1), marks.get(block), mine.has(block)];
      const looks = [table.get(block) ?? codes.status(block), store.link, ...own];
      return each(block, looks, () => cell(store, pool, block, focus, marks.get(block), mine.has(block)));
    };
    keep(cells, blocks.map(drawCell));
    if (labelled && store.rows.partial) label(range.first, range.count, store.link);
    if (labelled) return;
    reshape(range.count, room, store.theme);
    const changed = [...marks.keys()].filter((block) => marks.get(block) === "changed");
    const lists = [[...mine], changed].map((list) => JSON.stringify(ahead ? [] : list));
    repaint(codes, ...lists, chosen, codes.version, range.first, paint);
  }
  return { element, draw };
}
