// The reuse tree pane. Depth runs down and each branch takes a column; only what is in sight is drawn.
import { h, svg, put, clamp, empty, icon, number, visible } from "./dom.js";
import { describeBlock, focusOf } from "./focus.js";

const ROW = 34;
const TOP = 22;
const LOCK = "M2 5h8v6H2zM3.5 5V3.5a2.5 2.5 0 015 0V5H7.3V3.5a1.3 1.3 0 00-2.6 0V5z";

const byId = (a, b) => (a < b ? -1 : Number(a > b));

/** A column and a depth for each node, and a root for each identity. */
function arrange(nodes, ghosts) {
  const row = (id) => nodes.get(id) ?? ghosts.get(id);
  const children = new Map();
  const roots = new Map();
  for (const id of [...nodes.keys(), ...ghosts.keys()].sort(byId)) {
    const { parent, identity } = row(id);
    const [group, key] = row(parent) ? [children, parent] : [roots, identity];
    if (group.has(key)) group.get(key).push(id);
    else group.set(key, [id]);
  }
  const places = new Map();
  const columns = [];
  const heads = [];
  let depths = 0;
  for (const [identity, tops] of roots) {
    heads.push({ identity, column: columns.length });
    const stack = tops.map((id) => ({ id, depth: 0, from: columns.length })).reverse();
    let open = false; // whether the last column can go on
    while (stack.length) {
      const place = stack.pop();
      if (!open) columns.push([]);
      place.column = columns.length - 1;
      columns.at(-1).push(place);
      places.set(place.id, place);
      depths = Math.max(depths, place.depth + 1);
      const below = children.get(place.id) ?? [];
      for (let i = below.length - 1; i >= 0; i -= 1)
        stack.push({ id: below[i], depth: place.depth + 1, from: place.column });
      open = below.length > 0;
    }
  }
  return { places, columns, heads, depths };
}

/** Nodes that the last move took out of the tree, as they were. */
function evicted(store) {
  const ghosts = new Map();
  for (const frame of store.recent()) {
    for (const [table, id, old] of frame.undo ?? []) {
      if (table === "nodes" && old && !store.table("nodes").has(id)) ghosts.set(id, old);
    }
  }
  return ghosts;
}

function copyBadge(store, pool, block, focus) {
  const row = store.table(`blocks/${pool}`).get(block);
  return h(
    "span",
    {
      class: ["kv-copy", focus.pool === pool && focus.block === block && "kv-selected"],
      "data-status": row?.status ?? "cached",
      "data-pool": pool,
      "data-tier": store.table("pools").get(pool)?.tier,
      title: block === null ? pool : describeBlock(pool, block, row),
      onclick: () => block !== null && store.select({ pool, block }),
    },
    block === null ? pool : `${pool} ${block}`,
    row?.flight && " ⇄",
    row?.locks > 0 && h("span", { class: "kv-locks" }, icon(LOCK), String(row.locks)),
  );
}

export function treePane(store, tools) {
  const lines = svg("svg", { class: "kv-tree-lines" });
  const labels = h("div");
  const sheet = h("div", { class: "kv-tree-sheet" }, lines, labels);
  const element = h("div", { class: "kv-tree kv-scroll", onscroll: () => draw() }, sheet);
  let [layout, layoutKey, followed] = [];

  function draw() {
    const nodes = store.table("nodes");
    const ghosts = evicted(store);
    const key = `${store.treeVersion}/${[...ghosts.keys()]}`;
    if (key !== layoutKey) [layout, layoutKey] = [arrange(nodes, ghosts), key];

    const focus = focusOf(store);
    const recent = store.recent();
    const looker = recent.findLast((frame) => frame.op === "lookup")?.request ?? focus.request;
    const lookup = store.table("requests").get(looker);
    const path = new Set(lookup?.path);
    const [partial, matched] = lookup?.partial ?? [];
    const changes = new Map(
      recent.filter((frame) => frame.node !== undefined).map((frame) => [frame.node, frame]),
    );
    const leaving = recent.filter((frame) => frame.op === "evict");
    put(
      tools,
      lookup?.hits && h("span", { class: "kv-path-key" }, h("mark", null, "matched"), ` by ${looker}`),
      h("span", { class: "kv-muted" }, icon(LOCK), " requests using it"),
    );

    const blockSize = store.table("pools").values().next().value?.blockSize ?? 4;
    const roomy = (element.clientWidth - 12) / Math.max(1, layout.columns.length);
    const width = clamp(roomy, blockSize > 4 ? 190 : 120, blockSize > 4 ? 420 : 190);
    const x = (column) => 12 + column * width;
    const y = (depth) => TOP + depth * ROW;
    sheet.style.width = `${x(layout.columns.length) - 2}px`;
    sheet.style.height = `${y(layout.depths) + 4}px`;

    const chosen = () =>
      [...nodes].find(([, node]) => node.copies.some(([p, b]) => p === focus.pool && b === focus.block));
    const moment = `${store.cursor}/${JSON.stringify(store.selection)}`;
    if (moment !== followed) {
      const selecting = focus.block !== undefined && !followed?.endsWith(JSON.stringify(store.selection));
      followed = moment;
      const target = layout.places.get(
        (selecting ? chosen()?.[0] : undefined) ??
          [...changes.keys()].at(-1) ??
          partial ??
          lookup?.path.at(-1),
      );
      if (target) {
        element.scrollLeft = clamp(
          element.scrollLeft,
          x(target.column + 1) - element.clientWidth,
          x(target.column) - 12,
        );
        element.scrollTop = clamp(
          element.scrollTop,
          y(target.depth + 1) + 4 - element.clientHeight,
          y(target.depth) - TOP,
        );
      }
    }

    const left = Math.floor(element.scrollLeft / width) - 1;
    const right = left + element.clientWidth / width + 2;
    const top = element.scrollTop / ROW - 2;
    const bottom = top + element.clientHeight / ROW + 3;
    const inSight = layout.columns
      .slice(Math.max(0, left), Math.ceil(right) + 8)
      .flatMap((column) => column.filter(({ depth }) => depth >= top && depth <= bottom));
    const edges = [];
    const texts = inSight.map(({ id, column, depth, from }) => {
      const node = nodes.get(id) ?? ghosts.get(id);
      const state = ghosts.has(id) ? "evicted" : path.has(id) ? "matched" : id === partial ? "partial" : null;
      const start =
        from === column ? `M${x(column)} ${y(depth) - 8}` : `M${x(from)} ${y(depth) - 8}v9H${x(column)}`;
      edges.push(
        svg("path", { d: `${start}V${y(depth) + 26}`, "data-state": state }),
        svg("circle", { cx: x(column), cy: y(depth) + 26, r: 3.5, "data-state": state }),
      );
      const hit = state === "matched" ? node.pieces.length : state === "partial" ? matched : 0;
      const text = (pieces) => visible(pieces.join(""));
      const lost = leaving.filter((frame) => frame.node === id).flatMap((frame) => frame.touch ?? []);
      return h(
        "div",
        {
          class: "kv-node",
          style: `left:${x(column) + 8}px;top:${y(depth) + 3}px;width:${width - 12}px`,
          "data-node": id,
          "data-state": state,
          "data-mark": changes.has(id) && "changed",
        },
        h(
          "span",
          { class: "kv-edge", title: `${node.pieces.join("")} (${number(node.length)} tokens)` },
          hit > 0 && h("mark", null, text(node.pieces.slice(0, hit))),
          text(node.pieces.slice(hit)),
          node.length > node.pieces.length && "…",
        ),
        h(
          "span",
          { class: "kv-copies" },
          !ghosts.has(id) && node.copies.map(([pool, block]) => copyBadge(store, pool, block, focus)),
          lost.map(([pool, [[block]]]) =>
            h("s", { class: "kv-gone", title: "Just evicted" }, `${pool} ${block}`),
          ),
        ),
      );
    });
    const heads = layout.heads.filter(({ column }) => column >= left && column <= right);
    put(lines, edges);
    put(
      labels,
      heads.map(({ identity, column }) =>
        h(
          "div",
          { class: "kv-root", title: identity, style: `left:${x(column) - 6}px;width:${width - 6}px` },
          identity ?? "root",
        ),
      ),
      texts,
      !layout.places.size && empty("The log has stored nothing for reuse at this point."),
    );
  }
  return { element, draw };
}
