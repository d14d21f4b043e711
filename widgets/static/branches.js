// Where each node of the reuse tree sits: depth runs down, and each branch takes a column.
// Only the sizes of subtrees are kept, so a change costs one path and a drawing only what is in sight.
import { firstAtLeast } from "./dom.js";

const NONE = [];
const headOf = ({ rank, parent, identity }) => `${rank}/${parent === null ? identity : "?"}`;
const before = (a, b) => (typeof a === typeof b ? a < b : typeof a === "number");
const samePools = (a, b) =>
  a.copies.length === b.copies.length && a.copies.every(([pool], i) => pool === b.copies[i][0]);

function join(groups, key, id) {
  if (!groups.has(key)) groups.set(key, []);
  groups.get(key).splice(firstAtLeast(groups.get(key), id, before), 0, id);
}

function leave(groups, key, id) {
  groups.get(key).splice(firstAtLeast(groups.get(key), id, before), 1);
  if (!groups.get(key).length) groups.delete(key);
}

export class Branches {
  changed = new Set();
  rows = new Map(); // nodes, and the ghosts of those that have just gone
  version = 0;
  heads = []; // each rank's identities get a root each
  width = 0;
  height = 0;
  #children = new Map();
  #tops = new Map(); // by head: the nodes whose parent is not here
  #sizes = new Map();
  #ghosts = new Map();
  #folding = false;

  /** Take in what has changed. If `folding`, a chain of one-token nodes shares one row. */
  update(nodes, ghosts, folding) {
    for (const id of [...this.#ghosts.keys(), ...ghosts.keys()]) this.changed.add(id);
    if (!this.changed.size && folding === this.#folding) return;
    if (folding !== this.#folding) this.#sizes.clear();
    [this.#ghosts, this.#folding] = [ghosts, folding];
    for (const id of this.changed) {
      if (this.rows.has(id)) this.#remove(id);
      if (nodes.has(id) || ghosts.has(id)) this.#add(id, nodes.get(id) ?? ghosts.get(id));
    }
    this.changed.clear();
    this.version += 1;
    const heads = [...this.#tops].map(([key, tops]) => ({ ...this.rows.get(tops[0]), key, tops }));
    this.heads = heads.sort((a, b) => a.rank - b.rank || (before(a.tops[0], b.tops[0]) ? -1 : 1));
    [this.width, this.height] = [0, 0];
    for (const head of this.heads) {
      head.column = this.width;
      for (const top of head.tops) {
        this.width += this.#size(top).width;
        this.height = Math.max(this.height, this.#size(top).height);
      }
    }
  }

  /** The column and depth of a node, unless it is absent or its ancestors go round in a circle. */
  place(id) {
    if (!this.#sizes.has(id)) return undefined;
    let [column, depth] = [0, 0];
    for (let at = id, left = this.rows.size; left > 0; at = this.rows.get(at).parent, left -= 1) {
      const row = this.rows.get(at);
      const head = this.rows.has(row.parent) ? undefined : this.heads.find(({ key }) => key === headOf(row));
      for (const sibling of head?.tops ?? this.#children.get(row.parent)) {
        if (sibling === at) break;
        column += this.#size(sibling).width;
      }
      if (head) return { column: column + head.column, depth };
      depth += this.#folds(row.parent) ? 0 : 1;
    }
    return undefined;
  }

  /** The rows within a box. One that lies `beyond` it stands for the lines that pass through. */
  within(left, right, top, bottom) {
    const found = [];
    const groups = this.heads.map(({ tops, column }) => [tops, column, 0]);
    for (const [siblings, from, depth] of groups) {
      let column = from;
      for (const id of depth > bottom || from >= right ? NONE : siblings) {
        if (column >= right) {
          if (depth >= top) found.push({ ids: [id], column, depth, from, beyond: true });
          break;
        }
        const { width } = this.#size(id);
        if (column + width > left) {
          const ids = [id];
          while (this.#folds(ids.at(-1))) ids.push(this.#children.get(ids.at(-1))[0]);
          if (column >= left && depth >= top) found.push({ ids, column, depth, from });
          groups.push([this.#children.get(ids.at(-1)) ?? NONE, column, depth + 1]);
        }
        column += width;
      }
    }
    return found.sort((a, b) => a.column - b.column || a.depth - b.depth);
  }

  /** Whether a node's only child shares its row. */
  #folds(id) {
    const children = this.#folding && this.#children.get(id);
    if (children?.length !== 1) return false;
    const [own, child] = [this.rows.get(id), this.rows.get(children[0])];
    const alike = this.#ghosts.has(id) === this.#ghosts.has(children[0]) && own.differs === child.differs;
    return own.length === 1 && child.length === 1 && alike && samePools(own, child);
  }

  #size(id) {
    const sizes = this.#sizes;
    const pending = sizes.has(id) ? NONE : [id];
    for (const at of pending)
      for (const child of this.#children.get(at) ?? NONE) if (!sizes.has(child)) pending.push(child);
    for (let i = pending.length - 1; i >= 0; i -= 1) {
      let [width, height] = [0, 0];
      for (const child of this.#children.get(pending[i]) ?? NONE) {
        width += sizes.get(child).width;
        height = Math.max(height, sizes.get(child).height);
      }
      sizes.set(pending[i], { width: width || 1, height: height + (this.#folds(pending[i]) ? 0 : 1) });
    }
    return sizes.get(id);
  }

  #forget(id) {
    for (let at = id; this.#sizes.delete(at);) at = this.rows.get(at)?.parent;
  }

  #add(id, row) {
    for (const child of this.#children.get(id) ?? NONE)
      leave(this.#tops, headOf(this.rows.get(child)), child);
    this.rows.set(id, row);
    if (row.parent !== null) join(this.#children, row.parent, id);
    if (!this.rows.has(row.parent)) join(this.#tops, headOf(row), id);
    this.#forget(row.parent);
  }

  #remove(id) {
    const row = this.rows.get(id);
    this.#forget(id);
    if (!this.rows.has(row.parent)) leave(this.#tops, headOf(row), id);
    if (row.parent !== null) leave(this.#children, row.parent, id);
    this.rows.delete(id);
    for (const child of this.#children.get(id) ?? NONE) join(this.#tops, headOf(this.rows.get(child)), child);
  }
}
