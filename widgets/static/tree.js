// The reuse tree pane. Only what is in sight is drawn.
import {
  h,
  svg,
  put,
  cache,
  clamp,
  empty,
  hold,
  icon,
  keep,
  memo,
  number,
  plural,
  shortened,
} from "./dom.js";
import { focusOf, lacks, rankCount, treeOnly } from "./focus.js";
import { LOCK, nodeLabel } from "./nodes.js";

const ROW = 34;
const TOP = 22;
const MOST_LOST = 3;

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

/** After a jump, the node that changed most recently before the cursor. */
function lastChanged({ frames, applied, rows }) {
  const here = ({ node }, i) => i < applied && rows.branches.rows.has(node);
  return frames.findLast(here)?.node ?? rows.partial?.latest;
}

/** What stands out at this moment: the last lookup's path, or the selected request's, and what changed. */
function highlights(store, focus, ghosts) {
  const [recent, nodes] = [store.recent(), store.table("nodes")];
  const looker = recent.findLast((frame) => frame.op === "lookup")?.request ?? focus.request;
  const request = store.table("requests").get(looker);
  const [path, partials] = [new Set(request?.paths.flat()), new Map(request?.partials)];
  const stem = new Set();
  for (let id = focus.node; nodes.has(id) && !stem.has(id); id = nodes.get(id).parent) stem.add(id);
  const changes = recent.filter((frame) => frame.node !== undefined);
  const byNode = Map.groupBy(changes, (frame) => frame.node);

  function of(ids) {
    const own = ids.flatMap((id) => byNode.get(id) ?? []);
    const matched = ids.filter((id) => path.has(id));
    const whole = matched.reduce((sum, id) => sum + (nodes.get(id)?.length ?? 0), 0);
    const hit = whole + (partials.get(ids[matched.length]) ?? 0);
    const lost = own.filter(({ op }) => op === "evict").slice(0, MOST_LOST);
    return {
      state: ghosts.has(ids[0])
        ? "evicted"
        : matched.length === ids.length
          ? "matched"
          : hit > 0 && "partial",
      hit,
      stem: stem.has(ids[0]),
      changed: own.length > 0,
      lost: lost.map(({ pool, touch }) => `${pool} ${touch?.[0][1][0][0] ?? ""}`.trim()),
    };
  }
  return {
    looker: request?.hits && looker,
    latest: changes.at(-1)?.node ?? [...path, ...partials.keys()].at(-1),
    of,
  };
}

export function treePane(store, tools) {
  const lines = svg("svg", { class: "kv-tree-lines" });
  const labels = h("div");
  const sheet = h("div", { class: "kv-tree-sheet" }, lines, labels);
  const element = h("div", { class: "kv-tree kv-scroll", onscroll: scrolled }, sheet);
  const [labelRound, lineRound] = [cache(), cache()];
  let [size, width, seenCursor, seenSelection, seenRows, anchor] = [];
  let [left, top] = [0, 0];
  const x = (column) => 12 + column * width;
  const y = (depth) => TOP + depth * ROW;

  function scrolled() {
    if (Math.abs(element.scrollLeft - left) < 1 && Math.abs(element.scrollTop - top) < 1) return;
    [left, top] = [element.scrollLeft, element.scrollTop];
    draw(size);
  }

  /** Scroll to what has just been selected, or else to what the last move did. */
  function follow({ branches }, focus, marks) {
    const holds = ([id, { copies }]) =>
      id === focus.node || copies.some(([pool, block]) => pool === focus.pool && block === focus.block);
    // The node of a selected block may come later, from the kernel.
    const selection = JSON.stringify(store.selection) + Boolean(focus.row);
    let target = store.cursor === seenCursor ? undefined : marks.latest;
    if (!(Math.abs(store.cursor - seenCursor) <= 1) && !Object.keys(store.selection).length)
      target ??= lastChanged(store);
    if (selection !== seenSelection)
      target = store.table("nodes").entries().find(holds)?.[0] ?? target ?? marks.latest;
    if (store.rows !== seenRows) target ??= anchor;
    [seenCursor, seenSelection, seenRows, anchor] = [store.cursor, selection, store.rows, target ?? anchor];
    const { column, depth } = branches.place(target) ?? {};
    if (column !== undefined) {
      if (x(column) - 12 < left || x(column + 1) > left + size.width + 2)
        left = x(column + 0.5) - size.width / 2;
      top = clamp(top, y(depth + 1) + 4 - size.height, y(depth) - TOP);
    }
    left = clamp(left, 0, Math.max(0, x(branches.width) - 2 - size.width));
    top = clamp(top, 0, Math.max(0, y(branches.height) + 4 - size.height));
  }

  const idle = () =>
    !(
      store.status.engine ||
      store.ops.has("store") ||
      store.ops.has("evict") ||
      store.table("nodes").size ||
      store.rows.partial?.nodes
    );

  const legend = memo((differing, agreeing, looker, locks, all, columns) => {
    const tip = `The tree has about ${number(all)} nodes. Select a block, or search, to bring in its branch.`;
    put(
      tools,
      all > 0 && h("span", { class: "kv-badge", tip }, "nearby branches"),
      !all &&
        !looker &&
        columns > 0 &&
        h("span", { class: "kv-muted", tip: "Scroll sideways for the rest" }, `↔ ${columns} branches`),
      differing > 0 && h("b", { class: "kv-differs" }, `≠ the ranks differ in ${plural(differing, "node")}`),
      agreeing && h("span", null, "the ranks agree"),
      looker && h("span", null, h("mark", null, "matched"), ` by ${shortened(looker, 12)}`),
      locks &&
        h("span", { class: "kv-muted", tip: "How many requests are using a block" }, icon(LOCK), " in use"),
    );
  });

  function draw(given) {
    size = given;
    const [nodes, ghosts, focus] = [store.table("nodes"), evicted(store), focusOf(store)];
    const { branches, partial } = store.rows;
    const { blocks, blockSize = 0, numbered, rank } = store.table("pools").values().next().value ?? {};
    branches.update(nodes, ghosts, !numbered || blocks > 64);
    const marks = highlights(store, focus, ghosts);
    const ranked = rankCount(store) > 1;
    const differing = ranked ? nodes.values().reduce((sum, node) => sum + Boolean(node.differs), 0) : 0;
    const agreeing = ranked && !differing && !treeOnly(store) && !partial;

    const wordy = ranked || treeOnly(store) || blockSize > 4 || blocks > 64;
    // A node may have a badge for every pool of its rank.
    const badges = [...store.table("pools")].filter(([, pool]) => pool.rank === rank);
    const least = clamp(
      badges.reduce((sum, [name]) => sum + 5 * name.length + (wordy ? 48 : 34), 0),
      wordy ? 190 : 120,
      420,
    );
    width = clamp((size.width - 12) / (branches.width || 1), least, Math.max(least, wordy ? 420 : 190));
    const overflow = (branches.width - 0.5) * width > size.width ? branches.width : 0;
    legend(differing, agreeing, marks.looker, store.ops.has("request"), partial?.nodes ?? 0, overflow);
    sheet.style.width = `${x(branches.width) - 2}px`;
    sheet.style.height = `${y(branches.height) + 4}px`;
    hold(element, size.width, y(branches.height) + 16);
    follow(store.rows, focus, marks);

    const [first, stop] = [Math.floor((left - 12) / width), Math.ceil((left + size.width) / width)];
    const places = branches.within(first, stop, top / ROW - 2, (top + size.height) / ROW);
    const [label, line] = [labelRound(), lineRound()];
    const placed = (made, column, at) => {
      const style = `left:${x(column) + 8}px;top:${at}px;width:${width - 12}px`;
      if (made.placed !== style) made.style.cssText = made.placed = style;
      return made;
    };
    const edges = [];
    const rows = places.map(({ ids, column, depth, from, beyond }) => {
      const own = marks.of(ids);
      const state = { "data-state": own.state || (own.stem && "stem") };
      const d = `M${x(from)} ${y(depth) - 8}v9H${x(column)}v25`;
      const dot = { cx: x(column), cy: y(depth) + 26, r: 3.5, ...state };
      const build = () => svg("g", null, svg("path", { d, ...state }), svg("circle", dot));
      edges[state["data-state"] ? "push" : "unshift"](line(d, [state["data-state"]], build));
      if (beyond) return null;
      const node = branches.rows.get(ids[0]);
      const copies = node.copies.map(([pool, block]) => store.table(`blocks/${pool}`).get(block));
      const looks = [node, ids.at(-1), JSON.stringify(own), focus.node, focus.pool, focus.block, ...copies];
      return placed(
        label(ids[0], looks, () => nodeLabel(store, ids, focus, own)),
        column,
        y(depth) + 3,
      );
    });
    const root = ({ key, rank: own, identity, parent, column }) => {
      const words = [ranked && `rank ${own}`, parent === null ? identity : "prefix not in the cache"];
      const text = words.filter(Boolean).join(" ") || "root";
      return placed(
        label(`head ${key}`, [text], () => h("div", { class: "kv-root", tip: text }, text)),
        column,
        3,
      );
    };
    let nothing = "Nothing is stored for reuse at this point.";
    if (idle()) nothing = `${lacks(store, "store events")}, so there is no reuse tree.`;
    else if (partial?.nodes) nothing = "The nearest events touch no node. Select a block to see its branch.";
    keep(lines, edges);
    keep(labels, [
      branches.heads.filter(({ column }) => column >= first && column < stop).map(root),
      rows,
      !branches.width && label(null, [nothing], () => empty(nothing)),
    ]);
    return () => element.scrollTo(left, top);
  }
  return { element, draw, idle };
}
