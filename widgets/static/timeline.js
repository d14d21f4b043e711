// The timeline pane: a lane for the host and each stream, in issue order or in measured time.
import {
  h,
  svg,
  put,
  button,
  choice,
  clamp,
  draggable,
  hold,
  memo,
  number,
  pointIn,
  shortened,
} from "./dom.js";
import { focusOf, lacks, touches } from "./focus.js";
import { measure } from "./lanes.js";

const GUTTER = 72;
const AXIS = 18;
const ACCESSES = new Set(["read", "write", "copy"]);
const CLOCKS = { "cpu-queue": "CPU queue time, not a GPU's", cuda: "CUDA event time" };

function duration(seconds, digits = 3) {
  const [unit, size] = Math.abs(seconds) >= 10 ? ["s", 1] : ["ms", 1e-3];
  return `${(seconds / size).toLocaleString("en-US", { maximumSignificantDigits: digits })} ${unit}`;
}

/** Round times along the foot of the lanes. */
function ticks({ left, scale }, origin, room, y) {
  const rough = 90 / scale;
  const gap = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.max(0, Math.ceil((left - origin) / gap));
  return Array.from({ length: Math.ceil(room / scale / gap) }, (_, i) => {
    const x = GUTTER + (origin + (first + i) * gap - left) * scale;
    const text = svg("text", { x: x + 3, y: y - 2 }, duration((first + i) * gap, 9));
    return [svg("path", { class: "kv-rule", d: `M${x} ${y - 10}v10` }), text];
  });
}

function arrow([x1, y1], [x2, y2], kind, title) {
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

function shape(frame, x, width, y, pooled) {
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
function symbols(frames, pooled, mode) {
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
    [({ op }) => op === "alloc" || op === "step" || op === "pool", "bookkeeping"],
  ];
  const flying = mode === "order" && frames.some(({ op, stream }) => op === "copy" && stream);
  return [
    ...kinds.map(([is, label]) => frames.some(is) && sample(frames.find(is), label)),
    flying && stroke({ class: "kv-flight" }, "in flight"),
  ];
}

export function timelinePane(store, tools) {
  const canvas = svg("svg", { class: "kv-lanes" });
  const [signs, scale] = [h("span", { class: "kv-signs" }), h("span")];
  const legend = h("div", { class: "kv-legend" }, signs, scale);
  const element = h("div", { class: "kv-timeline" }, canvas, legend);
  const view = { mode: "order", left: 0, scale: 1 };
  let [plan, planKey, followed, framed] = [];
  const room = () => Math.max(50, element.clientWidth - GUTTER);

  function zoom(factor, pixel) {
    const anchor = view.left + pixel / view.scale;
    view.scale = clamp(view.scale * factor, room() / (plan.extent * 1.2), view.mode === "order" ? 4 : 1e9);
    view.left = anchor - pixel / view.scale;
    draw();
  }
  function pan(pixels) {
    view.left = clamp(
      view.left - pixels / view.scale,
      plan.origin - room() / view.scale / 2,
      plan.origin + plan.extent,
    );
    draw();
  }
  const atCursor = () => clamp((plan.starts[store.cursor - store.first] - view.left) * view.scale, 0, room());
  draggable(canvas, pan);
  canvas.addEventListener("wheel", (event) => {
    const zooming = event.ctrlKey || event.metaKey;
    if (!zooming && !event.shiftKey && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    event.preventDefault();
    if (zooming) zoom(event.deltaY > 0 ? 0.75 : 1 / 0.75, pointIn(canvas, event)[0] - GUTTER);
    else pan(-(event.deltaX || event.deltaY));
  });

  function setMode(mode) {
    Object.assign(view, { mode, scale: undefined });
    followed = framed = undefined;
    put(
      tools,
      choice(
        [
          ["order", "issue order"],
          ["time", "measured time"],
        ],
        mode,
        setMode,
      ),
      button("−", "Zoom out (Ctrl+wheel; drag to pan)", () => zoom(0.5, atCursor()), "zoom-out"),
      button("+", "Zoom in (Ctrl+wheel; drag to pan)", () => zoom(2, atCursor()), "zoom-in"),
    );
    store.redraw();
  }

  /** Bring newly selected events, or else a cursor that has moved, into sight. */
  function follow(picked) {
    const span = (indexes) => [
      Math.min(...indexes.map((index) => plan.starts[index - store.first])),
      Math.max(...indexes.map((index) => plan.ends[index - store.first])),
    ];
    view.scale ??= view.mode === "order" ? 1 : room() / plan.typical;
    const newlyPicked = picked.length > 1 && `${picked}` !== framed;
    if (newlyPicked || followed !== store.cursor) {
      const [from, to] = span(newlyPicked ? picked : [store.cursor]);
      if (newlyPicked) view.scale = Math.min(view.scale, (room() * 0.8) / (to - from));
      const seen = room() / view.scale;
      if (newlyPicked) view.left = (from + to - seen) / 2;
      else if (
        followed === undefined ||
        from < view.left + seen * 0.05 ||
        to > view.left + seen * 0.95 ||
        store.grain === "step"
      ) {
        view.left = Math.max(plan.origin - seen * 0.02, to - seen * (store.grain === "step" ? 0.92 : 0.6));
      }
    }
    [followed, framed] = [store.cursor, `${picked}`];
  }

  const caption = memo((text) => put(scale, text));

  function draw() {
    const key = `${view.mode}/${store.first}/${store.frames.length}`;
    if (key !== planKey) {
      [plan, planKey] = [measure(store, view.mode), key];
      put(signs, plan.usable && symbols(store.frames, plan.pooled, view.mode));
    }
    canvas.style.display = plan.usable ? "" : "none";
    if (!plan.usable) return caption(store.frames.length ? "This trace has no times." : "No events yet.");
    if (!element.clientWidth) return undefined;

    const focus = focusOf(store);
    const picked = (focus.events ?? []).filter((index) => store.frame(index));
    follow(picked);
    const width = element.clientWidth;
    hold(element, plan.lanes.length * 34 + 56);
    const pitch = clamp((element.clientHeight - legend.offsetHeight - AXIS - 4) / plan.lanes.length, 26, 60);
    const height = AXIS + pitch * plan.lanes.length;
    canvas.setAttribute("height", height);
    const px = (at) => clamp(GUTTER + (at - view.left) * view.scale, -2000, width + 2000);
    const laneY = (i) => AXIS + pitch * (plan.laneOf[i] + 0.5);
    const point = (i) => [(px(plan.starts[i]) + px(plan.ends[i])) / 2, laneY(i)];
    const related = (frame) => {
      if (focus.block !== undefined) return touches(frame, focus.pool, focus.block);
      if (focus.node !== undefined) return frame.node === focus.node;
      return focus.request !== undefined && frame.request === focus.request;
    };

    const [under, marks, arrows] = [[], [], []];
    const drawnTo = new Map(); // zoomed out, thousands of marks share a pixel
    const inSight = (a, b) => Math.max(a, b) >= GUTTER - 8 && Math.min(a, b) <= width + 8;
    let [previous, stepX] = [undefined, -Infinity];
    store.frames.forEach((frame, i) => {
      if (frame.silent) return;
      const index = store.first + i;
      const [x, end, y] = [px(plan.starts[i]), px(plan.ends[i]), laneY(i)];
      const mine = related(frame);
      if (mine && ACCESSES.has(frame.op)) {
        const crosses = previous !== undefined && plan.laneOf[previous] !== plan.laneOf[i];
        const blamed = picked.includes(index) && picked.includes(store.first + previous);
        if (crosses && !blamed && inSight(point(previous)[0], x))
          arrows.push(arrow(point(previous), point(i), "selection"));
        previous = i;
      }
      if (frame.op === "copy" && frame.stream && view.mode === "order") {
        const landed = px(plan.starts[(store.landings.get(index) ?? store.last) - store.first]);
        if (landed - end > 2 && inSight(end, landed))
          under.push(svg("path", { class: "kv-flight", d: `M${end} ${y}H${landed}` }));
      }
      if (!inSight(x, end)) return;
      if (frame.step !== store.frames[i - 1]?.step && frame.step !== undefined && x - stepX > 52) {
        stepX = x;
        under.push(
          svg("path", { class: "kv-rule", d: `M${x} 2V${height}` }),
          svg("text", { x: x + 3, y: 11 }, `step ${frame.step}`),
        );
      }
      const chosen = picked.includes(index);
      const track = plan.laneOf[i] * 2 + ACCESSES.has(frame.op);
      if (end < drawnTo.get(track) + 1.5 && !chosen && index !== store.cursor) return;
      drawnTo.set(track, end);
      if (store.frame(frame.follows) && (view.mode === "time" || view.scale > 0.2)) {
        arrows.push(arrow(point(frame.follows - store.first), point(i), frame.op));
      }
      const label = plan.labels[i] ?? frame.label ?? frame.op;
      marks.push(
        svg(
          "g",
          {
            class: ["kv-op", chosen && "kv-selected", mine && "kv-mine", index > store.cursor && "kv-future"],
            "data-op": frame.op,
            "data-label": label,
            "data-inferred": frame.inferred,
            "data-pooled": plan.pooled,
            tip: `event ${number(index)}${frame.inferred ? ", inferred" : ""}: ${frame.say}`,
            "data-event": index,
            "data-lane": plan.lanes[plan.laneOf[i]],
            onclick: () => store.moveTo(index),
          },
          shape(frame, x, end - x, y, plan.pooled),
          ACCESSES.has(frame.op) &&
            Math.min(end, width) - Math.max(x, GUTTER) > label.length * 5.6 + 4 &&
            svg("text", { x: (Math.max(x, GUTTER) + Math.min(end, width)) / 2 - 1, y: y + 3.5 }, label),
        ),
      );
    });
    if (store.status.findings[focus.finding]?.kind === "race" && picked.length > 1) {
      arrows.push(
        arrow(point(picked[0] - store.first), point(picked[1] - store.first), "missing", "missing wait"),
      );
    }

    const [cursorX] = point(store.cursor - store.first);
    const rows = plan.lanes.map((_, lane) => AXIS + pitch * (lane + 0.5));
    put(
      canvas,
      rows.map((y) => svg("path", { class: "kv-rule", d: `M${GUTTER} ${y}H${width}` })),
      under,
      view.mode === "time" && ticks(view, plan.origin, room(), height),
      svg("path", { class: "kv-cursor", d: `M${cursorX - 4} ${AXIS - 5}h8l-4 5V${height}V${AXIS}z` }),
      marks,
      arrows,
      svg("rect", { class: "kv-gutter", width: GUTTER - 2, height }),
      rows.map((y, lane) =>
        svg(
          "text",
          { class: "kv-lane-name", x: 4, y: y + 4, tip: plan.lanes[lane] },
          shortened(plan.lanes[lane]),
        ),
      ),
    );
    if (view.mode === "order")
      return caption(plan.pooled && store.ops.has("store") ? `${lacks(store, "streams")}.` : "");
    const seen = duration(room() / view.scale);
    return caption(`${seen} across (${CLOCKS[store.status.clock] ?? "the log's times"})`);
  }

  setMode("order");
  return { element, draw };
}
