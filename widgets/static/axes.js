// Following a layout's axes under the pointer, where there is no time to ask Python.

export const partsOf = (layout) => [...new Set(layout.axes.map(({ part }) => part).filter(Boolean))];

/** The axes of keys (0) or values (1). A digit of a split axis is worth `place`, out of `whole`. */
export function axesOf(layout, kv = 0) {
  const parts = partsOf(layout);
  const own = layout.axes.filter(({ part }) => !part || part === parts[Math.min(kv, parts.length - 1)]);
  const product = (axes, name) => axes.reduce((n, axis) => (axis.name === name ? n * axis.size : n), 1);
  return own.map((axis, at) => {
    const [place, whole] = [product(own.slice(at + 1), axis.name), product(own, axis.name)];
    const split = own.some((other) => other !== axis && other.name === axis.name);
    const inner = !own.slice(at + 1).some(({ name }) => name === axis.name);
    const label = split ? `${axis.name}${inner ? `%${axis.size}` : `/${place}`}` : axis.name;
    return { ...axis, place, whole, label };
  });
}

export const digitOf = (axis, index) => Math.floor((index[axis.name] ?? 0) / axis.place) % axis.size;

export const withDigit = (axis, index, digit) => ({
  ...index,
  [axis.name]: (index[axis.name] ?? 0) + (digit - digitOf(axis, index)) * axis.place,
});

export const offsetOf = (layout, index) =>
  axesOf(layout, index.kv).reduce((sum, axis) => sum + digitOf(axis, index) * axis.stride, 0);

export const totalOf = (layout) => layout.axes[0].size * layout.axes[0].stride;

/** The element at a byte, or the last one before it. */
export function indexOf(layout, offset) {
  const under = (kv) => {
    let [index, rest] = [{}, offset];
    for (const axis of axesOf(layout, kv)) {
      const digit = Math.min(axis.size - 1, Math.floor(rest / axis.stride));
      index = withDigit(axis, index, digit);
      rest -= digit * axis.stride;
    }
    return index;
  };
  return under(under(0).kv);
}

/** Byte ranges, within the axis at `depth`, of the elements that agree with `fixed`. Gaps under `grain` close. */
export function runs(layout, kv, depth, fixed, grain) {
  const halves = [axesOf(layout, 0), axesOf(layout, 1)];
  const found = [];
  function visit(axes, at, base) {
    const axis = axes[at];
    const span = axis ? axis.size * axis.stride : layout.itemsize;
    if (axis && span > grain && axes.slice(at).some(({ name }) => name in fixed)) {
      const skip = Math.max(1, Math.floor(grain / axis.stride));
      const [first, stop] =
        axis.name in fixed ? [digitOf(axis, fixed), digitOf(axis, fixed) + 1] : [0, axis.size];
      for (let i = first; i < stop; i += skip)
        visit(
          axis.name === "kv" && !axis.part ? halves[Math.min(i, 1)] : axes,
          at + 1,
          base + i * axis.stride,
        );
    } else if (found.length && base - found.at(-1)[1] < grain) found.at(-1)[1] = base + span;
    else found.push([base, base + span]);
  }
  visit(halves[Math.min(kv, 1)], depth, 0);
  return found;
}
