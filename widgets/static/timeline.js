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
import { ACCESSES, GUTTER, arrow, duration, shape, symbols, ticks } from "./symbols.js";

const AXIS = 18;
const CLOCKS = { "cpu-queue": "CPU queue time, not a GPU's", cuda: "CUDA event time" };

export function timelinePane(store, tools) {
  const canvas = svg("svg", { class: "kv-lanes" });
  const [signs, scale] = [h("span", { class: "kv-signs" }), h("span")];
  const legend = h("div", { class: "kv-legend" }, signs, scale);
  const element = h("div", { class: "kv-timeline" }, canvas, legend);
  const view = { mode: "order", left: 0, scale: 1 };
  let [plan, followed, framed] = [];
  let size = { width: 0, height: 0 };
  let [marks, pointer, legendHeight] = [[]];
  const room = () => Math.max(50, size.width - GUTTER);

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

  const inWindow = ({ events = [] }) => events.filter((index) => store.frame(index));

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

  const replan = memo((mode) => {
    const old = plan;
    plan = { ...measure(store, mode), first: store.first, mode };
    // Another window counts its pixels from another event, and the cursor must not jump.
    const shift = plan.starts[store.cursor - plan.first] - old?.starts[store.cursor - old.first];
    if (old?.mode === mode && !Number.isNaN(shift)) view.left += shift;
    else followed = undefined;
    canvas.style.display = plan.usable ? "" : "none";
    label(
      JSON.stringify([mode, plan.pooled, plan.usable, [...new Set(store.frames.map(({ op }) => op))].sort()]),
    );
  });
  const label = memo(() => put(signs, plan.usable && symbols(store.frames, plan.pooled, view.mode)));
  const gauge = memo(() => (legendHeight = legend.offsetHeight));
  const redraw = memo(() => lay(focusOf(store)));

  function draw(given = size) {
    size = given;
    replan(view.mode, store.frames, store.frames.length);
    if (!plan.usable) return caption(store.frames.length ? "This trace has no times." : "No events yet.");
    if (!size.width) return undefined;
    const focus = focusOf(store);
    follow(inWindow(focus));
    const seen = `${duration(room() / view.scale)} across (${CLOCKS[store.status.clock] ?? "the log's times"})`;
    const streamless = plan.pooled && store.ops.has("store") ? `${lacks(store, "streams")}.` : "";
    caption(view.mode === "order" ? streamless : seen);
    hold(element, size.width, plan.lanes.length * 34 + 56);
    gauge(size.width, legend.textContent.length);
    // Most moves leave the lanes where they are, and only the cursor goes on.
    const chosen = [JSON.stringify(store.selection), focus.pool, focus.block];
    redraw(plan, view.left, view.scale, size.width, size.height, legendHeight, ...chosen);
    const at = store.cursor - store.first;
    const x = GUTTER + ((plan.starts[at] + plan.ends[at]) / 2 - view.left) * view.scale;
    pointer.setAttribute("transform", `translate(${clamp(x, -20, size.width + 20)})`);
    for (const [index, mark] of marks) mark.classList.toggle("kv-future", index > store.cursor);
    return undefined;
  }

  function lay(focus) {
    const picked = inWindow(focus);
    const { width } = size;
    const pitch = clamp((size.height - legendHeight - AXIS - 4) / plan.lanes.length, 26, 60);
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

    const [under, arrows] = [[], []];
    marks = [];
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
      if (end < drawnTo.get(track) + 1.5 && !chosen) return;
      drawnTo.set(track, end);
      if (store.frame(frame.follows) && (view.mode === "time" || view.scale > 0.2)) {
        arrows.push(arrow(point(frame.follows - store.first), point(i), frame.op));
      }
      const label = plan.labels[i] ?? frame.label ?? frame.op;
      marks.push([
        index,
        svg(
          "g",
          {
            class: ["kv-op", chosen && "kv-selected", mine && "kv-mine"],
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
      ]);
    });
    // In a trace that was cut, a race may have outlived its accesses.
    const racing = picked.slice(0, 2).filter((index) => ACCESSES.has(store.frame(index).op));
    if (store.status.findings[focus.finding]?.kind === "race" && racing.length === 2) {
      arrows.push(
        arrow(point(picked[0] - store.first), point(picked[1] - store.first), "missing", "missing wait"),
      );
    }

    pointer = svg("path", { class: "kv-cursor", d: `M-4 ${AXIS - 5}h8l-4 5V${height}V${AXIS}z` });
    const rows = plan.lanes.map((_, lane) => AXIS + pitch * (lane + 0.5));
    put(
      canvas,
      rows.map((y) => svg("path", { class: "kv-rule", d: `M${GUTTER} ${y}H${width}` })),
      under,
      view.mode === "time" && ticks(view, plan.origin, room(), height),
      pointer,
      marks.map(([, mark]) => mark),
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
  }

  setMode("order");
  return { element, draw };
}
