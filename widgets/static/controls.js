// The commands that move the cursor, their buttons, and the sentences that say where it is.
import { h, button, icon, memo, number, put } from "./dom.js";
import { rankCount } from "./focus.js";

const INFERRED = "Worked out from the scheduler's output, and not seen to happen.";
const UNLOADED = "Waiting for the kernel. If this notebook was opened without one, run the cell again.";
const PAUSES = { event: 700, step: 900 };
const PLAY = "M3 1l8 5-8 5z";
const PAUSE = "M2 1h3v10H2zM7 1h3v10H7z";

/** Resolves to whether the cursor could move. Past the end, it steps the live engine. */
async function step(store, direction, grain) {
  const { total, busy, engine } = store.status;
  if (direction < 0 ? store.cursor > 0 : store.cursor < total - 1) {
    const before = store.cursor;
    store.moveTo(store.neighbour(direction, grain), grain);
    return Boolean(store.link) || store.cursor !== before;
  }
  if (direction < 0 || store.stepping) return false;
  if (!(store.link && busy)) {
    store.say(
      store.link && engine
        ? "The engine is idle. Submit a prompt to go on."
        : "This is the end of the trace.",
    );
    return false;
  }
  const { notice } = await (store.stepping = store.link.ask({ do: "step" }));
  store.stepping = null;
  if (notice || store.status.total === total) return false;
  if (grain === "event") {
    store.moveTo(total - 1);
    store.moveTo(store.neighbour(1, grain));
  } else store.moveTo(store.status.total - 1, grain);
  return true;
}

async function play(store) {
  const run = (store.playing = store.playing ? null : {});
  store.redraw();
  await store.stepping; // a step that was asked for just before must not end the play
  const { grain } = store;
  while (run && store.playing === run && store.listeners.size && (await step(store, 1, grain))) {
    await new Promise((resolve) => setTimeout(resolve, PAUSES[grain]));
  }
  if (store.playing === run) store.playing = null;
  store.redraw();
}

export function commands(store) {
  const resume = (direction) => () => store.link?.ask({ do: direction });
  const turn = (by) => {
    const { length } = store.status.findings;
    const from = store.selection.finding ?? (by > 0 ? -1 : 0);
    if (length) store.showFinding((from + by + length) % length);
    else store.say(`There is no finding to go to (${store.status.headline}).`);
  };
  const manual = (move) => () => {
    store.playing = null;
    move();
  };
  return {
    start: manual(() => store.moveTo(0)),
    "step-back": manual(() => step(store, -1, "step")),
    "event-back": manual(() => step(store, -1, "event")),
    play: () => play(store),
    "event-forward": manual(() => step(store, 1, "event")),
    "step-forward": manual(() => step(store, 1, "step")),
    end: manual(() => store.moveTo(store.status.total - 1, "step")),
    reverse: manual(resume("reverse")),
    forward: manual(resume("forward")),
    "next-finding": manual(() => turn(1)),
    "previous-finding": manual(() => turn(-1)),
    clear: () => store.select({}),
  };
}

/** Where the events come from, in a word and in a sentence. */
function source({ link, status, whole, first, last }) {
  const range = `events ${number(first)}–${number(last)}`;
  if (!link) return [whole ? "saved, no kernel" : `saved: ${range}, no kernel`, "It steps without Python."];
  if (status.engine) return ["● live engine", "Stepping past the end runs the engine."];
  if (!status.grew) return ["recorded", "The trace is open in the kernel."];
  const time = new Date(status.grew * 1000).toLocaleTimeString("en-GB");
  return [`● updated ${time}`, "At the end of the trace, the view follows its source."];
}

export function controls(store) {
  const run = commands(store);
  const key = (name, tip, ...label) => button(label, tip, run[name], name);
  const playButton = key("play", "Play or pause (Space)");
  const stepButtons = [
    key("step-back", "Back one engine step (Shift+←)", icon("M6 1v10L0 6zM12 1v10L6 6z"), "step"),
    key("step-forward", "Forward one engine step (Shift+→)", "step", icon("M0 1v10l6-5zM6 1v10l6-5z")),
  ];
  const slider = h("input", {
    type: "range",
    min: 0,
    "aria-label": "Position in the trace",
    oninput: () => store.moveTo(slider.valueAsNumber),
  });
  const flags = h("span", { class: "kv-flags" });
  const where = h("span", { class: "kv-where" });
  const origin = h("span", { class: "kv-source" });
  const stepLine = h("p", { class: "kv-step-line" });
  const eventLine = h("p", { class: "kv-event-line", "aria-live": "polite" });
  const element = h(
    "div",
    { class: "kv-controls" },
    h(
      "div",
      { class: "kv-bar" },
      key("start", "Go to the start (Home)", icon("M1 1h2v10H1zM11 1v10L4 6z")),
      stepButtons[0],
      key("event-back", "Back one event (←)", icon("M9 1v10L3 6z"), "event"),
      playButton,
      key("event-forward", "Forward one event (→)", "event", icon("M3 1v10l6-5z")),
      stepButtons[1],
      key("end", "Go to the end (End)", icon("M9 1h2v10H9zM1 1v10l7-5z")),
      h("span", { class: "kv-track" }, slider, flags),
      where,
      origin,
    ),
    h("div", { class: "kv-say" }, stepLine, eventLine),
  );

  const drawPlay = memo((on) => put(playButton, icon(on ? PAUSE : PLAY), on ? "pause" : "play"));
  const drawOrigin = memo((word, tip) => put(origin, h("span", { tip }, word)));
  const drawBar = memo((findings, total, stepped) => {
    const flag = ({ index, headline }, i) =>
      h("span", {
        style: `left:${(100 * index) / (total - 1)}%`,
        tip: headline,
        onclick: () => store.showFinding(i),
      });
    put(flags, findings ? findings.map(flag) : []);
    slider.max = Math.max(0, total - 1);
    where.style.minWidth = `${8 + 2 * number(total).length}ch`; // so that the slider keeps its length
    for (const part of [...stepButtons, stepLine]) part.hidden = !stepped;
  });
  const line = (target) =>
    memo((title, text, at, inferred) =>
      put(
        target,
        h("b", null, title),
        h(
          "span",
          { tip: text.length > 160 && text },
          inferred && h("span", { class: "kv-badge", tip: INFERRED }, "inferred"),
          text,
          at && [" ", h("code", null, at)],
        ),
      ),
    );
  const [sayStep, sayEvent] = [line(stepLine), line(eventLine)];

  function draw() {
    const { total, findings, engine } = store.status;
    const frame = store.current;
    const stepped = Boolean(engine) || store.stepped;
    drawBar(findings.length && findings, total, stepped);
    slider.value = store.wanted ?? store.cursor;
    drawPlay(Boolean(store.playing));
    drawOrigin(...source(store));
    put(where, frame && `event ${number(store.wanted ?? store.cursor)} of ${number(total - 1)}`);

    const rank = rankCount(store) > 1 ? `, rank ${frame?.rank}` : "";
    if (frame?.step === undefined) sayStep("No step", "Outside the engine's steps.");
    else sayStep(`Step ${frame.step}${rank}`, store.summaries.get(`${frame.step}/${frame.rank}`) ?? "");
    stepLine.classList.toggle("kv-lead", store.grain === "step");
    eventLine.classList.toggle("kv-lead", store.grain === "event" || !stepped);
    eventLine.classList.toggle("kv-told", Boolean(store.notice));
    eventLine.classList.toggle("kv-notice", Boolean(store.notice && store.failed));
    if (store.wanted !== undefined)
      sayEvent("Note", `Fetching event ${number(store.wanted)} from the kernel…`);
    else if (store.notice) sayEvent("Note", store.notice);
    else if (!frame) sayEvent("", store.loaded ? "Nothing has been recorded yet." : UNLOADED);
    else sayEvent(frame.op, frame.say, frame.at, frame.inferred);
  }
  return { element, draw };
}
