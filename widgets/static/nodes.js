// What one row of the reuse tree says: a node, or a chain of one-token nodes.
import { h, icon, plural, visible } from "./dom.js";
import { describeBlock } from "./focus.js";
import { nodeName } from "./python.js";

export const LOCK = "M2 5h8v6H2zM3.5 5V3.5a2.5 2.5 0 015 0V5H7.3V3.5a1.3 1.3 0 00-2.6 0V5z";

const SHOWN = 64;

function copyBadge(store, nodes, number, focus) {
  const [pool, block] = nodes[0].copies[number];
  const blocks = nodes.map(({ copies }) => copies[number][1]);
  const row = store.table(`blocks/${pool}`).get(block);
  return h(
    "span",
    {
      class: ["kv-copy", focus.pool === pool && blocks.includes(focus.block) && "kv-selected"],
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
    block !== null && blocks.length > 1 && `…${blocks.at(-1)}`,
    nodes[0].repeats.map(([name, copies]) => name === pool && `×${copies}`),
    row?.flight && " ⇄",
    row?.locks > 0 && h("span", { class: "kv-locks" }, icon(LOCK), String(row.locks)),
  );
}

/** `hit` is how many of its tokens a lookup matched, and `lost` the evictions of the last move. */
export function nodeLabel(store, ids, focus, { state, hit, changed, lost }) {
  const nodes = ids.map((id) => store.rows.branches.rows.get(id));
  const pieces = nodes.slice(0, SHOWN).flatMap((node) => node.pieces);
  const length = nodes.reduce((sum, node) => sum + node.length, 0);
  const text = (some) => visible(some.join(""));
  const name = ids.length > 1 ? plural(ids.length, "node") : `node ${nodeName(ids[0])}`;
  const { differs, copies } = nodes[0];
  return h(
    "div",
    {
      class: ["kv-node", ids.includes(focus.node) && "kv-selected"],
      "data-node": ids[0],
      "data-state": state,
      "data-mark": changed && "changed",
      onclick: () => store.select({ node: ids.at(-1) }),
    },
    h(
      "span",
      { class: "kv-edge", tip: `${pieces.join("").trim()}\n${plural(length, "token")}, ${name}`.trim() },
      hit > 0 && h("mark", null, text(pieces.slice(0, hit))),
      text(pieces.slice(hit)),
      length > pieces.length && "…",
      !length && h("i", null, "tokens not given"),
    ),
    h(
      "span",
      { class: "kv-copies" },
      state !== "evicted" && copies.map((_, number) => copyBadge(store, nodes, number, focus)),
      ids.length > 1 &&
        h("i", null, `${hit > 0 && hit < length ? `${hit} of ` : ""}${plural(length, "node")}`),
      lost.map((place) => h("s", { class: "kv-gone", tip: "Just evicted" }, place)),
      state !== "evicted" && differs && h("b", { class: "kv-differs", tip: differs }, `≠ ${differs}`),
    ),
  );
}
