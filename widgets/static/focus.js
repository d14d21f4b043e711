// Looking up what the selection and the last move point at, in the rows at the cursor.

/** The selection with its gaps filled: the block and offset of a token or a node. */
export function focusOf(store) {
  const focus = { ...store.selection };
  const pools = store.table("pools");
  const copy = store
    .table("nodes")
    .get(focus.node)
    ?.copies.find(([, block]) => block !== null);
  if (focus.block === undefined && copy) [focus.pool, focus.block] = copy;
  if (focus.block === undefined && focus.position !== undefined) Object.assign(focus, locate(store, focus));
  const row = focus.block === undefined ? undefined : store.table(`blocks/${focus.pool}`).get(focus.block);
  return { ...focus, row, blockSize: pools.get(focus.pool)?.blockSize };
}

/** Whom to ask where the selected KV is from: its request if that is using the slot, and else the slot. */
export function lineageOf(store, { request, position, pool, block, offset, finding }) {
  const slot = offset === undefined || block === undefined ? undefined : { pool, block, offset };
  if (position === undefined) return slot;
  const tables = store.table("requests").get(request)?.tables ?? [];
  const mapped = tables.some(([name, table]) => name === pool && table.includes(block));
  const blamed = store.status.findings[finding]?.index === store.cursor;
  return mapped || blamed || !slot ? { request, position } : slot;
}

function locate(store, { request, position }) {
  const pools = store.table("pools");
  for (const [pool, table] of store.table("requests").get(request)?.tables ?? []) {
    const size = pools.get(pool).blockSize;
    const block = table[Math.floor(position / size)];
    if (block >= 0) return { pool, block, offset: position % size };
  }
  // Before its table is set, a matched token is wherever the tree has it.
  for (const [pool, { blockSize }] of pools) {
    const node = store
      .table("nodes")
      .get(store.table("requests").get(request)?.paths[0]?.[Math.floor(position / blockSize)]);
    const block = node?.copies.find(([name]) => name === pool)?.[1];
    if (block != null) return { pool, block, offset: position % blockSize };
  }
  // Once its request has let go, follow the KV itself to wherever it is cached.
  for (const pool of pools.keys()) {
    for (const [block, row] of store.table(`blocks/${pool}`)) {
      const offset = position - row.start;
      if (row.request === request && offset >= 0 && offset < row.filled) return { pool, block, offset };
    }
  }
  return {};
}

/** What the last move did to each block of a pool: "read", or "changed". */
export function activity(store, pool) {
  const marks = new Map();
  for (const frame of store.recent()) {
    for (const [name, runs] of frame.touch ?? []) {
      if (name !== pool || (frame.op === "table" && store.grain === "step")) continue;
      for (const [first, last] of runs) {
        for (let block = first; block <= last; block += 1) {
          if (frame.op !== "read") marks.set(block, "changed");
          else if (!marks.has(block)) marks.set(block, "read");
        }
      }
    }
  }
  return marks;
}

/** The blocks of a pool in the selected request's table. */
export function requestBlocks(store, pool) {
  const tables = store.table("requests").get(store.selection.request)?.tables ?? [];
  return new Set(tables.find(([name]) => name === pool)?.[1]);
}

export const isSink = (store, pool, block) => store.table("pools").get(pool)?.sink.includes(block);

export function describeBlock(store, pool, block) {
  const row = store.table(`blocks/${pool}`).get(block);
  if (unowned(store)) return `${pool} block ${block}${row?.flight ? ": a copy is in flight" : ""}`;
  if (!row && isSink(store, pool, block)) return `${pool} block ${block}: a sink for padding`;
  if (!row) return `${pool} block ${block}: ${store.rows.codes(pool).status(block)}`;
  const more = row.refs > row.holders.length ? ", …" : "";
  const holders = row.refs ? `held by ${row.holders.join(", ")}${more}` : "no holder";
  const flight =
    { in: "a copy into it is in flight; ", out: "a copy out of it is in flight; " }[row.flight] ?? "";
  const unknown = store.ops.has("request") ? "; nothing known is written" : "";
  const content = row.request === null ? unknown : `; KV of ${row.request}, from position ${row.start}`;
  return `${pool} block ${block}: ${flight}${holders}${content}`;
}

export const touches = (frame, pool, block) =>
  frame.touch?.some(([name, runs]) => name === pool && runs.some(([a, b]) => a <= block && block <= b)) ??
  false;

/** How a pane says that the log lacks something, when the browser may hold only part of the log. */
export const lacks = (store, what) =>
  store.status.engine
    ? `No ${what} yet`
    : `${store.whole ? "This trace has" : "These events have"} no ${what}`;

/** Whether the log says only what each pool holds, as a stream of KV events does. */
export const treeOnly = (store) =>
  store.table("pools").size > 0 &&
  store
    .table("pools")
    .values()
    .every((pool) => !pool.numbered);

/** Whether the log has accesses and says nothing of who holds a block, so that "free" would mislead. */
export const unowned = ({ ops, rows }) =>
  !rows.owned &&
  ["read", "write", "copy"].some((op) => ops.has(op)) &&
  !["alloc", "adopt", "hold"].some((op) => ops.has(op));

export const rankCount = (store) => new Set([...store.table("pools").values()].map((pool) => pool.rank)).size;
