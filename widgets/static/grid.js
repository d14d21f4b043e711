// One pool as a grid: labelled cells when few blocks are in range, and a dense map when many are.
import { h, put, button, clamp, number, plural, pointIn, visible, zoomOf } from "./dom.js";
import { describeBlock, requestBlocks, unowned } from "./focus.js";

const GLYPHS = { free: "○", held: "●", cached: "◆", "in flight": "⇄" };
const STATUSES = Object.keys(GLYPHS);
const LABELLED = 64;
const MAP_HEIGHT = 128;

function cell(store, pool, block, focus, mark, mine) {
  const row = store.table(`blocks/${pool}`).get(block);
  const status = row?.status ?? "free";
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
      h("span", { class: "kv-refs" }, row?.refs ? `×${row.refs}` : ""),
    ),
    h(
      "span",
      // If not all fits, a block that is still filling shows its newest tokens.
      { class: ["kv-cell-text", row?.filled < store.table("pools").get(pool).blockSize && "kv-filling"] },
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

/** How `count` blocks fill a map: cells of `size` pixels, each standing for `per` blocks. */
function geometry(width, count) {
  const size = clamp(Math.floor(Math.sqrt((width * MAP_HEIGHT) / count)), 1, 16);
  const columns = Math.max(1, Math.floor(width / size));
  const per = size > 1 ? 1 : Math.ceil(count / (columns * MAP_HEIGHT * 2));
  return { size, columns, per, rows: Math.ceil(count / per / columns) };
}

function paint(canvas, table, range, shape, outlined) {
  const { size, columns, per, rows } = shape;
  const style = getComputedStyle(canvas);
  const colours = STATUSES.map((status) => style.getPropertyValue(`--kv-${status.replace(" ", "-")}`).trim());
  const codes = new Uint8Array(Math.ceil(range.count / per));
  const code = Object.fromEntries(STATUSES.map((status, i) => [status, i]));
  table.forEach((row, block) => {
    const at = Math.floor((block - range.first) / per);
    if (at >= 0 && at < codes.length) codes[at] = Math.max(codes[at], code[row.status]);
  });

  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer);
  const packed = colours.map((hex) =>
    Number.parseInt(`ff${hex.slice(5, 7)}${hex.slice(3, 5)}${hex.slice(1, 3)}`, 16),
  );
  for (let i = 0; i < codes.length; i += 1) pixels[i] = packed[codes[i]];
  const small = new OffscreenCanvas(columns, rows);
  small.getContext("2d").putImageData(image, 0, 0);

  const ratio = Math.ceil(devicePixelRatio * zoomOf(canvas));
  Object.assign(canvas, { width: columns * size * ratio, height: rows * size * ratio });
  canvas.style.width = `${columns * size}px`;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(small, 0, 0, columns * size, rows * size);
  const corner = (at) => [(at % columns) * size, Math.floor(at / columns) * size];
  if (size >= 5) {
    pen.fillStyle = style.getPropertyValue("--kv-paper");
    for (let x = 1; x <= columns; x += 1) pen.fillRect(x * size - 1, 0, 1, rows * size);
    for (let y = 1; y <= rows; y += 1) pen.fillRect(0, y * size - 1, columns * size, 1);
    Object.assign(pen, { font: `${size - 4}px sans-serif`, textAlign: "center", textBaseline: "middle" });
    codes.forEach((status, at) => {
      const [x, y] = corner(at);
      if (status && size >= 9) pen.fillText(GLYPHS[STATUSES[status]], x + size / 2 - 0.5, y + size / 2);
    });
  }
  for (const [blocks, colour, reach] of outlined) {
    pen.strokeStyle = style.getPropertyValue(colour);
    pen.lineWidth = 1.5;
    for (const block of blocks) {
      if (block < range.first || block >= range.first + range.count) continue;
      const [x, y] = corner(Math.floor((block - range.first) / per));
      pen.strokeRect(x - reach, y - reach, size - 1 + 2 * reach, size - 1 + 2 * reach);
    }
  }
}

export function poolGrid(store, pool) {
  const { blocks: capacity, blockSize, tier } = store.table("pools").get(pool);
  const range = { first: 0, count: capacity };
  const drawn = [];
  let shape;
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

  function draw(focus, marks) {
    const table = store.table(`blocks/${pool}`);
    const counts = { held: 0, cached: 0, "in flight": 0, ...table.totals, free: capacity - table.size };
    const terms = STATUSES.map((status, i) => [
      i ? " + " : `${number(capacity)} = `,
      h("span", { "data-status": status }, `${GLYPHS[status]} ${number(counts[status])} ${status}`),
    ]);
    put(
      totals,
      unowned(store)
        ? h("i", null, `${plural(capacity, "block")}; the log does not say who holds them`)
        : terms,
    );

    const chosen = focus.pool === pool && focus.block !== undefined ? [focus.block] : [];
    if (chosen.length && centre !== focus.block) {
      centre = focus.block;
      if (centre < range.first || centre >= range.first + range.count) show(centre, range.count);
    }
    const labelled = range.count <= LABELLED;
    const hint = labelled ? "" : "; zoom in for labels";
    put(span, `blocks ${number(range.first)}–${number(range.first + range.count - 1)}${hint}`);
    Object.assign(pan, { max: capacity - range.count, value: range.first, hidden: range.count === capacity });
    canvas.hidden = labelled;
    const mine = requestBlocks(store, pool);
    const blocks = labelled ? Array.from({ length: range.count }, (_, i) => range.first + i) : [];
    // Most moves change a few cells, and laying out text is what a redraw costs.
    while (cells.children.length > blocks.length) cells.lastChild.remove();
    blocks.forEach((block, i) => {
      const looks = [
        block,
        table.get(block),
        chosen[0] === block && (focus.offset ?? -1),
        marks.get(block),
        mine.has(block),
      ];
      if (cells.children[i] && looks.every((value, j) => value === drawn[i][j])) return;
      drawn[i] = looks;
      const fresh = cell(store, pool, block, focus, marks.get(block), mine.has(block));
      if (cells.children[i]) cells.children[i].replaceWith(fresh);
      else cells.append(fresh);
    });
    if (labelled || !element.clientWidth) return;
    shape = geometry(element.clientWidth, range.count);
    canvas.ariaLabel = `Map of the ${pool} pool: ${totals.textContent}`;
    const changed = [...marks].filter(([, mark]) => mark === "changed").map(([block]) => block);
    paint(canvas, table, range, shape, [
      [mine, "--kv-select", 0],
      [changed, "--kv-ink", 0],
      [chosen, "--kv-select", 2],
    ]);
  }
  return { element, draw };
}
