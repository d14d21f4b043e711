// The reuse tree pane. Only what is in sight is drawn.
import { h, svg, put, clamp, empty, hold, icon, plural, shortened, visible } from "./dom.js";
import { describeBlock, focusOf, lacks, rankCount, treeOnly } from "./focus.js";
import { nodeName } from "./python.js";
import { arrange } from "./branches.js";

const ROW = 34;
const TOP = 22;
const LOCK = "M2 5h8v6H2zM3.5 5V3.5a2.5 2.5 0 015 0V5H7.3V3.5a1.3 1.3 0 00-2.6 0V5z";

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

function copyBadge(store, node, [pool, block], focus) {
  const row = store.table(`blocks/${pool}`).get(block);
  return h(
    "span",
    {
      class: ["kv-copy", focus.pool === pool && focus.block === block && "kv-selected"],
      "data-status": row?.status ?? "cached",
      "data-pool": pool,
      "data-tier": store.table("pools").get(pool)?.tier,
      tip: block === null ? `It has a copy in ${pool}.` : describeBlock(store, pool, block),
      onclick: (event) => {
        if (block === null) return;
        event.stopPropagation();
        store.select({ pool, block });
      },
    },
    `${pool.replace(/@\d+$/, "")} ${block ?? ""}`, // its root names the rank
    node.repeats.map(([name, copies]) => name === pool && `×${copies}`),
    row?.flight && " ⇄",
    row?.locks > 0 && h("span", { class: "kv-locks" }, icon(LOCK), String(row.locks)),
  );
}

/** What stands out at this moment: the last lookup's path, or the selected request's, and what changed. */
function highlights(store, focus, ghosts) {
  const recent = store.recent();
  const looker = recent.findLast((frame) => frame.op === "lookup")?.request ?? focus.request;
  const request = store.table("requests").get(looker);
  const [path, partials] = [new Set(request?.paths.flat()), new Map(request?.partials)];
  const stem = new Set();
  const nodes = store.table("nodes");
  for (let id = focus.node; nodes.has(id) && !stem.has(id); id = nodes.get(id).parent) stem.add(id);
  const changes = recent.filter((frame) => frame.node !== undefined);
  return {
    looker: request?.hits && looker,
    partials,
    stem,
    changes,
    latest: changes.at(-1)?.node ?? [...path, ...partials.keys()].at(-1),
    stateOf: (id) => (ghosts.has(id) ? "evicted" : path.has(id) ? "matched" : partials.has(id) && "partial"),
  };
}

function nodeLabel(store, id, node, focus, marks) {
  const state = marks.stateOf(id);
  const hit = state === "matched" ? node.pieces.length : (marks.partials.get(id) ?? 0);
  const text = (pieces) => visible(pieces.join(""));
  const changes = marks.changes.filter((frame) => frame.node === id);
  const lost = changes.filter((frame) => frame.op === "evict");
  return h(
    "div",
    {
      class: ["kv-node", focus.node === id && "kv-selected"],
      "data-node": id,
      "data-state": state,
      "data-mark": changes.length > 0 && "changed",
      onclick: () => store.select({ node: id }),
    },
    h(
      "span",
      {
        class: "kv-edge",
        tip: `${node.pieces.join("").trim()}\n${plural(node.length, "token")}, node ${nodeName(id)}`.trim(),
      },
      hit > 0 && h("mark", null, text(node.pieces.slice(0, hit))),
      text(node.pieces.slice(hit)),
      node.length > node.pieces.length && "…",
      !node.length && h("i", null, "tokens not given"),
    ),
    h(
      "span",
      { class: "kv-copies" },
      state !== "evicted" && node.copies.map((copy) => copyBadge(store, node, copy, focus)),
      lost.map(({ pool, touch }) =>
        h("s", { class: "kv-gone", tip: "Just evicted" }, `${pool} ${touch?.[0][1][0][0] ?? ""}`.trim()),
      ),
      state !== "evicted" &&
        node.differs &&
        h("b", { class: "kv-differs", tip: node.differs }, `≠ ${node.differs}`),
    ),
  );
}

export function treePane(store, tools) {
  const lines = svg("svg", { class: "kv-tree-lines" });
  const labels = h("div");
  const sheet = h("div", { class: "kv-tree-sheet" }, lines, labels);
  const element = h("div", { class: "kv-tree kv-scroll", onscroll: () => draw() }, sheet);
  let [layout, layoutKey, width, seenCursor, seenSelection] = [];
  const x = (column) => 12 + column * width;
  const y = (depth) => TOP + depth * ROW;

  /** Scroll to a block that has just been selected, or else to what the last move did. */
  function follow(focus, marks) {
    const selection = JSON.stringify(store.selection);
    if (selection === seenSelection && store.cursor === seenCursor) return;
    const holds = ([id, node]) =>
      id === focus.node || node.copies.some(([pool, block]) => pool === focus.pool && block === focus.block);
    const chosen = selection === seenSelection ? undefined : [...store.table("nodes")].find(holds)?.[0];
    [seenCursor, seenSelection] = [store.cursor, selection];
    const { column, depth } = layout.places.get(chosen ?? marks.latest) ?? {};
    if (column === undefined) return;
    element.scrollLeft = clamp(element.scrollLeft, x(column + 1) - element.clientWidth, x(column) - 12);
    element.scrollTop = clamp(element.scrollTop, y(depth + 1) + 4 - element.clientHeight, y(depth) - TOP);
  }

  const idle = () =>
    !(store.status.engine || store.ops.has("store") || store.ops.has("evict") || store.table("nodes").size);

  function draw() {
    const [nodes, ghosts, focus] = [store.table("nodes"), evicted(store), focusOf(store)];
    const key = `${store.treeVersion}/${[...ghosts.keys()]}`;
    if (key !== layoutKey) [layout, layoutKey] = [arrange(nodes, ghosts), key];
    const marks = highlights(store, focus, ghosts);
    const ranked = rankCount(store) > 1;
    const differing = ranked ? [...nodes.values()].filter((node) => node.differs).length : 0;
    put(
      tools,
      differing > 0 && h("b", { class: "kv-differs" }, `≠ the ranks differ in ${plural(differing, "node")}`),
      ranked && !differing && !treeOnly(store) && h("span", null, "the ranks agree"),
      marks.looker && h("span", null, h("mark", null, "matched"), ` by ${shortened(marks.looker, 12)}`),
      store.ops.has("request") && h("span", { class: "kv-muted" }, icon(LOCK), " requests using it"),
    );

    const wordy = ranked || treeOnly(store) || store.table("pools").values().next().value?.blockSize > 4;
    width = clamp(
      (element.clientWidth - 12) / (layout.columns.length || 1),
      wordy ? 190 : 120,
      wordy ? 420 : 190,
    );
    sheet.style.width = `${x(layout.columns.length) - 2}px`;
    sheet.style.height = `${y(layout.depths) + 4}px`;
    hold(element, y(layout.depths) + 16);
    follow(focus, marks);

    const left = Math.max(0, Math.floor(element.scrollLeft / width) - 1);
    const right = Math.ceil(left + element.clientWidth / width) + 2;
    const top = element.scrollTop / ROW - 2;
    const level = ({ depth }) => depth >= top && depth <= top + element.clientHeight / ROW + 3;
    const inSight = layout.columns.slice(left, right).flatMap((column) => column.filter(level));
    // Of the many forks that may pass through from one node, one line is enough.
    const passing = layout.forks.filter((fork) => fork.from < right && fork.column >= right && level(fork));
    const beyond = new Map(passing.map((fork) => [`${fork.from}/${fork.depth}`, fork]));
    const edge = ({ id, column, depth, from }) => {
      const state = { "data-state": marks.stateOf(id) || (marks.stem.has(id) && "stem") };
      return [
        svg("path", { d: `M${x(from)} ${y(depth) - 8}v9H${x(column)}v25`, ...state }),
        svg("circle", { cx: x(column), cy: y(depth) + 26, r: 3.5, ...state }),
      ];
    };
    const placed = (label, column, at) => {
      label.style.cssText = `left:${x(column) + 8}px;top:${at}px;width:${width - 12}px`;
      return label;
    };
    const root = ({ rank, identity, parent }) =>
      [ranked && `rank ${rank}`, parent === null ? identity : "prefix not in the cache"]
        .filter(Boolean)
        .join(" ") || "root";
    put(lines, [...beyond.values(), ...inSight].map(edge));
    put(
      labels,
      layout.heads
        .filter(({ column }) => column >= left && column < right)
        .map((head) => placed(h("div", { class: "kv-root", tip: root(head) }, root(head)), head.column, 3)),
      inSight.map(({ id, column, depth }) =>
        placed(nodeLabel(store, id, nodes.get(id) ?? ghosts.get(id), focus, marks), column, y(depth) + 3),
      ),
      !layout.places.size &&
        empty(
          idle()
            ? `${lacks(store, "store events")}, so there is no reuse tree.`
            : "Nothing is stored for reuse at this point.",
        ),
    );
  }
  return { element, draw, idle };
}
