// The timeline's marks, arrows, ticks and legend.
import { h, svg } from "./dom.js";

export const GUTTER = 72;
export const ACCESSES = new Set(["read", "write", "copy"]);

export function duration(seconds, digits = 3) {
  const [unit, size] = Math.abs(seconds) >= 10 ? ["s", 1] : ["ms", 1e-3];
  return `${(seconds / size).toLocaleString("en-US", { maximumSignificantDigits: digits })} ${unit}`;
}

/** Round times along the foot of the lanes. */
export function ticks({ left, scale }, origin, room, y) {
  const rough = 90 / scale;
  const gap = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.max(0, Math.ceil((left - origin) / gap));
  return Array.from({ length: Math.ceil(room / scale / gap) }, (_, i) => {
    const x = GUTTER + (origin + (first + i) * gap - left) * scale;
    const text = svg("text", { x: x + 3, y: y - 2 }, duration((first + i) * gap, 9));
    return [svg("path", { class: "kv-rule", d: `M${x} ${y - 10}v10` }), text];
  });
}

export function arrow([x1, y1], [x2, y2], kind, title) {
  const sign = Math.sign(y2 - y1) || 1;
  const [from, to] = [y1 + sign * 7, y2 - sign * 9];
  const bend = (from + to) / 2;
  return svg(
    "g",
    { class: "kv-arrow", "data-arrow": kind },
    svg("path", { d: `M${x1} ${from}C${x1} ${bend} ${x2} ${bend} ${x2} ${to - sign * 4}` }),
    svg("path", { class: "kv-head", d: `M${x2} ${to}l-3.5 ${-sign * 6}h7z` }),
    title && svg("text", { x: (x1 + x2) / 2 + 6, y: bend + 4 }, title),
  );
}

export function shape(frame, x, width, y, pooled) {
  const middle = x + width / 2;
  if (pooled && frame.pool !== undefined) {
    const up = frame.op === "store" ? 1 : -1;
    return svg("path", { d: `M${middle} ${y - 6 * up}l5 ${11 * up}h-10z` });
  }
  if (ACCESSES.has(frame.op))
    return svg("rect", { x, y: y - 9, width: Math.max(2, width - 2), height: 18, rx: 3 });
  if (frame.op === "record") return svg("path", { d: `M${middle} ${y - 6}l6 6-6 6-6-6z` });
  if (frame.op === "wait" || frame.op === "sync") return svg("circle", { cx: middle, cy: y, r: 5 });
  return svg("rect", { x: middle - 2, y: y - 6, width: 4, height: 12, rx: 1 });
}

/** Only the symbols that these events use, drawn as the lanes draw them. */
export function symbols(frames, pooled, mode) {
  const sample = (frame, label) => {
    const looks = { "data-op": frame.op, "data-inferred": frame.inferred, "data-pooled": pooled };
    const mark = svg("g", { class: "kv-symbol", ...looks }, shape(frame, 1, 22, 10, pooled));
    return h("span", null, svg("svg", { viewBox: "0 0 22 20" }, mark), label);
  };
  const stroke = (attributes, label) =>
    h(
      "span",
      null,
      svg("svg", { viewBox: "0 0 22 20" }, svg("path", { d: "M1 10h20", ...attributes })),
      label,
    );
  const kinds = [
    [(frame) => frame.inferred, "inferred, not seen"],
    [({ op, inferred }) => (op === "read" || op === "write") && !inferred, "read or write"],
    [({ op, inferred }) => op === "copy" && !inferred, "copy"],
    [({ op }) => op === "record", "record"],
    [({ op }) => op === "wait" || op === "sync", "wait or sync"],
    [({ op }) => pooled && op === "store", "stored"],
    [({ op }) => pooled && op === "evict", "evicted"],
    [({ op }) => op === "alloc" || op === "step" || op === "pool", "other"],
  ];
  const flying = mode === "order" && frames.some(({ op, stream }) => op === "copy" && stream);
  return [
    ...kinds.map(([is, label]) => frames.some(is) && sample(frames.find(is), label)),
    flying && stroke({ class: "kv-flight" }, "in flight"),
  ];
}
