// Where each node of the reuse tree sits: depth runs down, and each branch takes a column.

const ascending = (a, b) => (a < b ? -1 : Number(a > b));

/** Each rank's identities get a root each. `forks` are the lines that lead sideways to a new column. */
export function arrange(nodes, ghosts) {
  const row = (id) => nodes.get(id) ?? ghosts.get(id);
  const children = new Map();
  const roots = new Map();
  for (const id of [...nodes.keys(), ...ghosts.keys()].sort(ascending)) {
    const { parent, rank, identity } = row(id);
    const [group, key] = row(parent)
      ? [children, parent]
      : [roots, `${rank}/${parent === null ? identity : "?"}`];
    if (group.has(key)) group.get(key).push(id);
    else group.set(key, [id]);
  }
  const layout = { places: new Map(), columns: [], heads: [], forks: [], depths: 0 };
  const { columns } = layout;
  for (const tops of [...roots.values()].sort((a, b) => row(a[0]).rank - row(b[0]).rank)) {
    layout.heads.push({ ...row(tops[0]), column: columns.length });
    const stack = tops.map((id) => ({ id, depth: 0, from: columns.length })).reverse();
    let open = false; // whether the last column can go on
    while (stack.length) {
      const place = stack.pop();
      if (!open) columns.push([]);
      place.column = columns.length - 1;
      columns.at(-1).push(place);
      layout.places.set(place.id, place);
      if (place.from !== place.column) layout.forks.push(place);
      layout.depths = Math.max(layout.depths, place.depth + 1);
      const below = children.get(place.id) ?? [];
      for (const id of below.toReversed()) stack.push({ id, depth: place.depth + 1, from: place.column });
      open = below.length > 0;
    }
  }
  return layout;
}
