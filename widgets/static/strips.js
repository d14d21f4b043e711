// One layout's axes in memory order. Each strip magnifies one cell of the strip above it.
import { h, svg, put, clamp, number, pointIn } from "./dom.js";
import { axesOf, digitOf, indexOf, offsetOf, partsOf, runs, totalOf, withDigit } from "./axes.js";

const LEFT = 150;
const HEAD = 15;
const SIZE = 86;

/** Exact while it fits its column. */
function bytes(count) {
  const power = count < 1e7 ? 0 : Math.floor(Math.log2(count) / 10);
  return power ? `${Number((count / 1024 ** power).toPrecision(4))} ${" KMGTPE"[power]}iB` : number(count);
}

const cellName = (layout, name, i) =>
  name === "kv" ? (partsOf(layout)[i] ?? ["K", "V"][i] ?? String(i)) : String(i);

/** An element's index, with its axes in the memory order of `like`. */
export function indexText(layout, index, like = layout) {
  const known = [...like.axes, ...layout.axes].filter(({ name }) => name in index);
  const names = new Set(known.map(({ name }) => name));
  return `[${[...names].map((name) => `${name} ${cellName(layout, name, index[name])}`).join(", ")}]`;
}

export function facts(layout, brief = false) {
  const tuple = (values) => `(${values.join(", ")})`;
  const parts = partsOf(layout).map((part, kv) => {
    const own = axesOf(layout, kv).filter((axis) => axis.part);
    return `${part} as ${tuple(own.map(({ label }) => label))}`;
  });
  const { axes, itemsize } = layout;
  const shape = `shape ${tuple(axes.map(({ size }) => size))}, strides ${tuple(axes.map(({ stride }) => stride / itemsize))}`;
  return [
    h("b", null, layout.name),
    ` ${[layout.dtype, ...(parts.length || brief ? parts : [shape])].join(", ")}`,
  ];
}

/** `probe` hears of the element under the pointer, and `pick` of a click on it. */
export function strips(probe, pick) {
  const element = svg("svg", { class: "kv-strips" });
  let layout, index, pitch;

  const room = () => element.clientWidth - LEFT - 8;

  element.addEventListener("mousemove", (event) => {
    const [x, y] = pointIn(element, event);
    const axes = axesOf(layout, index.kv);
    const row = Math.floor((y - HEAD) / pitch);
    const along = (x - LEFT) / room();
    if (along < 0 || along >= 1 || row < 0 || row > axes.length) return;
    const axis = axes[row - 1];
    probe(
      axis
        ? withDigit(axis, index, Math.floor(along * axis.size))
        : indexOf(layout, Math.floor(along * totalOf(layout))),
    );
  });
  // A hover redraws the strips, and a browser sends no click when the pressed element has been replaced.
  element.addEventListener("pointerdown", () => pick(index));

  function strip(row, axes, fixed) {
    const depth = Math.max(row - 1, 0);
    const axis = axes[depth];
    const y = HEAD + row * pitch;
    const [tall, cell, span] = [pitch - 6, room() / axis.size, axis.size * axis.stride];
    const inside = (outer) => !(outer.name in fixed) || digitOf(outer, fixed) === digitOf(outer, index);
    const lit =
      fixed && axes.slice(0, depth).every(inside)
        ? runs(layout, index.kv ?? 0, depth, fixed, span / room())
        : [];
    const bar = (from, to, name) =>
      svg("rect", {
        class: name,
        x: LEFT + (from / span) * room(),
        y,
        width: Math.max(1.5, ((to - from) / span) * room()),
        height: tall,
      });
    const text = (x, words, more) => svg("text", { x, y: y + tall / 2 + 4, ...more }, words);
    const parts = [bar(0, span, "kv-strip"), lit.map(([from, to]) => bar(from, to, "kv-lit"))];
    if (row === 0) {
      const at = offsetOf(layout, index);
      return svg(
        "g",
        { "data-axis": "bytes" },
        parts,
        bar(at, at, "kv-probe"),
        text(4, `all ${bytes(span)}${span < 1e7 ? " bytes" : ""}`),
      );
    }
    const at = digitOf(axis, index);
    const every = 2 ** Math.max(0, Math.ceil(Math.log2((String(axis.size).length * 6 + 8) / cell)));
    for (let i = 0; i < axis.size; i += every) {
      if (i) parts.push(svg("path", { class: "kv-rule", d: `M${LEFT + i * cell} ${y}v${tall}` }));
      const [x, anchor] = every > 1 ? [LEFT + i * cell + 2, "start"] : [LEFT + (i + 0.5) * cell, "middle"];
      if (x < LEFT + room() - 6)
        parts.push(text(x, cellName(layout, axis.name, i), { class: "kv-tick", "text-anchor": anchor }));
    }
    const funnel = `M${LEFT + at * cell} ${y + tall}h${Math.max(1, cell)}L${LEFT + room()} ${y + pitch}H${LEFT}z`;
    return svg(
      "g",
      { "data-axis": axis.label },
      parts,
      bar(at * axis.stride, (at + 1) * axis.stride, "kv-probe"),
      row < axes.length && svg("path", { class: "kv-funnel", d: funnel }),
      svg(
        "g",
        {
          tip: `${axis.label} has ${number(axis.size)} indexes. The next one is ${number(axis.stride)} bytes on.`,
        },
        text(4, axis.label, { class: "kv-lane-name" }),
        text(SIZE, number(axis.size), { "text-anchor": "end" }),
        text(LEFT - 6, bytes(axis.stride), { "text-anchor": "end" }),
      ),
    );
  }

  /** `fixed` is the block, and maybe the token, whose bytes are lit. */
  function draw(shown, probed, fixed, rowPitch) {
    [layout, index, pitch] = [shown, probed, clamp(rowPitch, 19, 36)];
    const axes = axesOf(layout, index.kv);
    const hint = fixed
      ? `lit: block ${fixed.block}${"token" in fixed ? `, token ${fixed.token}` : ""}`
      : "select a token to light up its bytes";
    const heading = (x, words) => svg("text", { x, y: 10, "text-anchor": "end" }, words);
    element.setAttribute("height", HEAD + pitch * rowsOf(layout));
    if (room() <= 0) return;
    put(
      element,
      heading(SIZE, "size"),
      heading(LEFT - 6, "stride, B"),
      heading(LEFT + room(), hint),
      [undefined, ...axes].map((_, row) => strip(row, axes, fixed)),
    );
  }
  return { element, draw };
}

/** Room for the part with the most axes, so that nothing jumps when the pointer crosses from keys to values. */
const rowsOf = (layout) => 1 + Math.max(axesOf(layout, 0).length, axesOf(layout, 1).length);

/** The height of a strip when all must fit in `height`. */
export const pitchFor = (layout, height) => (height - HEAD) / rowsOf(layout);

export function byteInput(go) {
  const input = h("input", { type: "number", min: 0, "aria-label": "Byte offset" });
  input.addEventListener("input", () => input.valueAsNumber >= 0 && go(Math.floor(input.valueAsNumber)));
  const show = (offset) => {
    if (document.activeElement !== input) input.value = offset;
  };
  return { input, show };
}
