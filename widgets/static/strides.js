// The stride pane: a pool's axes in memory order. Each strip magnifies one cell of the strip above it.
import { h, svg, put, choice, clamp, empty, number } from "./dom.js";
import { focusOf } from "./focus.js";

const LEFT = 132;
const HEAD = 15;

const offsetOf = (axes, index) => axes.reduce((sum, axis) => sum + (index[axis.name] ?? 0) * axis.stride, 0);

function indexOf(axes, offset) {
  const index = {};
  for (const axis of axes) {
    index[axis.name] = Math.min(axis.size - 1, Math.floor(offset / axis.stride));
    offset -= index[axis.name] * axis.stride;
  }
  return index;
}

/** Byte ranges of the elements that agree with `fixed`, merged where they are closer than `grain`. */
function runs(axes, fixed, itemsize, grain, base = 0, found = []) {
  const [axis, ...inner] = axes;
  const span = axis ? axis.size * axis.stride : itemsize;
  if (axis && span > grain && axes.some(({ name }) => name in fixed)) {
    const skip = Math.max(1, Math.floor(grain / axis.stride));
    const [first, stop] = axis.name in fixed ? [fixed[axis.name], fixed[axis.name] + 1] : [0, axis.size];
    for (let i = first; i < stop; i += skip)
      runs(inner, fixed, itemsize, grain, base + i * axis.stride, found);
  } else if (found.length && base - found.at(-1)[1] < grain) found.at(-1)[1] = base + span;
  else found.push([base, base + span]);
  return found;
}

const cellName = (axis, i) => (axis.name === "kv" ? (["K", "V"][i] ?? String(i)) : String(i));

export function stridesPane(store, tools) {
  const facts = h("p", { class: "kv-facts" });
  const canvas = svg("svg", { class: "kv-strips" });
  const probed = h("code", { class: "kv-index" });
  const byte = h("input", { type: "number", min: 0, "aria-label": "Byte offset" });
  const readout = h("p", { class: "kv-readout" }, probed, "⇄ byte", byte);
  const element = h("div", { class: "kv-strides" }, facts, canvas, readout);
  let [pool, index, followed, layout, pitch, toolsKey] = [undefined, {}];

  const room = () => element.clientWidth - LEFT - 8;
  const total = () => layout.axes[0].size * layout.axes[0].stride;

  byte.addEventListener("input", () => {
    if (byte.valueAsNumber >= 0) index = indexOf(layout.axes, Math.min(byte.valueAsNumber, total() - 1));
    draw();
  });
  canvas.addEventListener("mousemove", (event) => {
    const box = canvas.getBoundingClientRect();
    const strip = Math.floor((event.clientY - box.top - HEAD) / pitch);
    const along = (event.clientX - box.left - LEFT) / room();
    if (along < 0 || along >= 1 || strip < 0 || strip > layout.axes.length) return;
    const axis = layout.axes[strip - 1];
    index = axis
      ? { ...index, [axis.name]: Math.floor(along * axis.size) }
      : indexOf(layout.axes, Math.floor(along * total()));
    draw();
  });
  canvas.addEventListener("click", () => {
    if ("block" in index) store.select({ pool, block: index.block, offset: index.token });
  });

  function strip(row, axes, fixed, inside) {
    const [axis] = axes;
    const y = HEAD + row * pitch;
    const [tall, cell] = [pitch - 6, room() / axis.size];
    const span = axis.size * axis.stride;
    const lit = fixed && inside ? runs(axes, fixed, layout.itemsize, span / room()) : [];
    const bar = (from, to, name) =>
      svg("rect", {
        class: name,
        x: LEFT + (from / span) * room(),
        y,
        width: Math.max(1.5, ((to - from) / span) * room()),
        height: tall,
      });
    const parts = [bar(0, span, "kv-strip"), lit.map(([from, to]) => bar(from, to, "kv-lit"))];
    if (row === 0) {
      const at = offsetOf(axes, index);
      return svg(
        "g",
        { "data-axis": "bytes" },
        parts,
        bar(at, at, "kv-probe"),
        svg("text", { x: 4, y: y + tall - 3 }, `all ${number(span)} bytes`),
      );
    }
    const at = index[axis.name];
    const every = Math.ceil((String(axis.size).length * 6 + 8) / cell);
    for (let i = 0; i < axis.size; i += every) {
      if (i) parts.push(svg("path", { class: "kv-rule", d: `M${LEFT + i * cell} ${y}v${tall}` }));
      const [x, anchor] = every > 1 ? [LEFT + i * cell + 2, "start"] : [LEFT + (i + 0.5) * cell, "middle"];
      if (x < LEFT + room() - 6)
        parts.push(
          svg(
            "text",
            { class: "kv-tick", x, y: y + tall / 2 + 3.5, "text-anchor": anchor },
            cellName(axis, i),
          ),
        );
    }
    const funnel = `M${LEFT + at * cell} ${y + tall}h${Math.max(1, cell)}L${LEFT + room()} ${y + pitch}H${LEFT}z`;
    return svg(
      "g",
      { "data-axis": axis.name },
      parts,
      bar(at * axis.stride, (at + 1) * axis.stride, "kv-probe"),
      axes.length > 1 && svg("path", { class: "kv-funnel", d: funnel }),
      svg("text", { class: "kv-lane-name", x: 4, y: y + tall - 3 }, axis.name),
      svg("text", { x: 68, y: y + tall - 3, "text-anchor": "end" }, number(axis.size)),
      svg("text", { x: LEFT - 6, y: y + tall - 3, "text-anchor": "end" }, number(axis.stride)),
    );
  }

  function draw() {
    const pools = store.table("pools");
    const focus = focusOf(store);
    const place = `${focus.pool}/${focus.block}/${focus.offset}`;
    if (place !== followed && focus.block !== undefined) {
      pool = focus.pool;
      index = { ...index, block: focus.block, token: focus.offset ?? 0 };
    }
    followed = place;
    if (!pools.has(pool)) pool = pools.keys().next().value;
    if (toolsKey !== `${pool}/${pools.size}`) {
      toolsKey = `${pool}/${pools.size}`;
      const choose = (name) => {
        pool = name;
        draw();
      };
      put(
        tools,
        choice(
          [...pools.keys()].map((name) => [name, name]),
          pool,
          choose,
        ),
      );
    }
    layout = pools.get(pool)?.layout;
    const known = layout?.axes?.length > 0;
    canvas.style.display = readout.style.display = known ? "" : "none";
    if (!known)
      return put(
        facts,
        empty(
          layout
            ? `The log names this layout ${layout.name ?? layout}, and gives no strides.`
            : "The log gives no layout for this pool.",
        ),
      );
    if (!element.clientWidth) return undefined;

    const { axes, itemsize } = layout;
    index = Object.fromEntries(axes.map(({ name, size }) => [name, clamp(index[name] ?? 0, 0, size - 1)]));
    const fixed = focus.pool === pool &&
      focus.block !== undefined && {
        block: focus.block,
        ...(focus.offset !== undefined && { token: focus.offset }),
      };
    const tuple = (values) => `(${values.join(", ")})`;
    put(
      facts,
      h("b", null, layout.name),
      ` ${layout.dtype}, shape ${tuple(axes.map(({ size }) => size))}, strides ${tuple(axes.map(({ stride }) => stride / itemsize))}`,
    );
    put(probed, `[${axes.map((axis) => `${axis.name} ${cellName(axis, index[axis.name])}`).join(", ")}]`);
    if (document.activeElement !== byte) byte.value = offsetOf(axes, index);

    pitch = clamp(
      (element.clientHeight - facts.offsetHeight - readout.offsetHeight - HEAD - 8) / (axes.length + 1),
      19,
      36,
    );
    canvas.setAttribute("height", HEAD + pitch * (axes.length + 1));
    const within = (depth) =>
      axes.slice(0, depth).every(({ name }) => !(name in fixed) || fixed[name] === index[name]);
    const hint = fixed
      ? `lit: block ${fixed.block}${"token" in fixed ? `, token ${fixed.token}` : ""}`
      : "select a token to light up its bytes";
    return put(
      canvas,
      svg("text", { x: 68, y: 10, "text-anchor": "end" }, "size"),
      svg("text", { x: LEFT - 6, y: 10, "text-anchor": "end" }, "stride, B"),
      svg("text", { x: LEFT + room(), y: 10, "text-anchor": "end" }, hint),
      strip(0, axes, fixed, true),
      axes.map((_, depth) => strip(depth + 1, axes.slice(depth), fixed, fixed && within(depth))),
    );
  }
  return { element, draw };
}
