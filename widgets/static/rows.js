// The rows at the cursor. Python computed every patch; this applies them, and says how to undo them.
import { Branches } from "./branches.js";

export const STATUSES = ["free", "held", "cached", "in flight"];

export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i += 1) bytes[i] = text.charCodeAt(i);
  return bytes;
}

/** The status of each block of a pool, as its place in `STATUSES`. Blocks past the end are free. */
export class Codes {
  version = 0;

  constructor(array = new Uint8Array(0)) {
    this.array = array;
    this.totals = new Int32Array(4);
    for (let i = 0; i < array.length; i += 1) this.totals[array[i]] += 1;
  }

  static unpack(base64) {
    const bytes = bytesOf(base64);
    const fours = new Uint32Array(bytes.length);
    for (let i = 0; i < bytes.length; i += 1) fours[i] = (bytes[i] | (bytes[i] << 12)) & 0x000f000f;
    for (let i = 0; i < bytes.length; i += 1) fours[i] = (fours[i] | (fours[i] << 6)) & 0x03030303;
    return new Codes(new Uint8Array(fours.buffer));
  }

  status(block) {
    return STATUSES[this.array[block] ?? 0];
  }

  set(block, code) {
    if (code === (this.array[block] ?? 0)) return;
    if (block >= this.array.length) {
      const shorter = this.array;
      this.array = new Uint8Array(Math.max(block + 1, 2 * shorter.length));
      this.array.set(shorter);
    }
    this.totals[this.array[block]] -= 1;
    this.totals[code] += 1;
    this.array[block] = code;
    this.version += 1;
  }
}

export class Rows {
  branches = new Branches();
  #tables = new Map();
  #codes;

  /** With `partial`, only some blocks and nodes have rows, and it gives the status of every block. */
  constructor(partial) {
    this.partial = partial;
    this.owned = Boolean(partial); // whether any block has had a holder
    this.#codes = new Map(partial?.codes.map(([pool, packed]) => [pool, Codes.unpack(packed)]));
  }

  table(name) {
    if (!this.#tables.has(name)) this.#tables.set(name, new Map());
    return this.#tables.get(name);
  }

  codes(pool) {
    if (!this.#codes.has(pool)) this.#codes.set(pool, new Codes());
    return this.#codes.get(pool);
  }

  /** Returns the patch that undoes it. A row is replaced, never changed, so panes can compare rows by identity. */
  patch([name, key, fields]) {
    const table = this.table(name);
    const old = table.get(key) ?? null;
    const row = fields && old ? { ...old, ...fields } : fields;
    if (fields?.grown) {
      row.tables = old.tables.map(([pool, entries], i) => [pool, entries.concat(fields.grown[i])]);
      delete row.grown;
    }
    this.owned ||= row?.refs > 0;
    if (row) table.set(key, row);
    else table.delete(key);
    if (name === "nodes") this.branches.changed.add(key);
    else if (name.startsWith("blocks/"))
      this.codes(name.slice(7)).set(key, row ? STATUSES.indexOf(row.status) : 0);
    return [name, key, old];
  }
}
