// Moving the cursor, by button and key, and the sentences that say where it is.
import { h, icon, number, put } from "./dom.js";
import { rankCount } from "./focus.js";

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
  store.stepping = true;
  const { notice } = await store.link.ask({ do: "step" });
  store.stepping = false;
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
  const { grain } = store;
  while (run && store.playing === run && store.listeners.size && (await step(store, 1, grain))) {
    await new Promise((resolve) => setTimeout(resolve, PAUSES[grain]));
  }
  if (store.playing === run) store.playing = null;
  store.redraw();
}

function commands(store) {
  const resume = (direction) => () => store.link?.ask({ do: direction });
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
    clear: () => store.select({}),
  };
}

const KEYS = {
  Home: "start",
  "Shift+ArrowLeft": "step-back",
  ArrowLeft: "event-back",
  " ": "play",
  ArrowRight: "event-forward",
  "Shift+ArrowRight": "step-forward",
  End: "end",
  r: "reverse",
  c: "forward",
  Escape: "clear",
};

const forNotebook = (event) =>
  event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");

// JupyterLab must not take plain keys typed here for its own, or "d d" would delete the cell. Saving and
// running must still work, so the attribute that stops it is set key by key, before JupyterLab looks.
globalThis.kvscopeKeys ??= (event) =>
  event.target.closest?.(".kvscope")?.toggleAttribute("data-lm-suppress-shortcuts", !forNotebook(event));
window.addEventListener("keydown", globalThis.kvscopeKeys, true);

export function listenForKeys(root, store) {
  const run = commands(store);
  root.addEventListener("keydown", (event) => {
    if (forNotebook(event)) return;
    event.stopPropagation();
    const typing = event.target.matches("input:not([type=range]), select");
    const name = KEYS[(event.shiftKey ? "Shift+" : "") + event.key];
    if (typing || !name || (event.key === " " && event.target.matches("button, summary"))) return;
    event.preventDefault();
    run[name]();
  });
}

export function controls(store) {
  const run = commands(store);
  const key = (name, title, ...label) =>
    h("button", { type: "button", "data-do": name, title, "aria-label": title, onclick: run[name] }, label);
  const playButton = key("play", "Play or pause (Space)");
  const slider = h("input", {
    type: "range",
    min: 0,
    "aria-label": "Position in the trace",
    oninput: () => store.moveTo(slider.valueAsNumber),
  });
  const where = h("span", { class: "kv-where" });
  const source = h("span", { class: "kv-source" });
  const stepLine = h("p", { class: "kv-step-line" });
  const eventLine = h("p", { class: "kv-event-line", "aria-live": "polite" });
  const element = h(
    "div",
    { class: "kv-controls" },
    h(
      "div",
      { class: "kv-bar" },
      key("start", "Go to the start (Home)", icon("M1 1h2v10H1zM11 1v10L4 6z")),
      key("step-back", "Back one engine step (Shift+←)", icon("M6 1v10L0 6zM12 1v10L6 6z"), "step"),
      key("event-back", "Back one event (←)", icon("M9 1v10L3 6z"), "event"),
      playButton,
      key("event-forward", "Forward one event (→)", "event", icon("M3 1v10l6-5z")),
      key("step-forward", "Forward one engine step (Shift+→)", "step", icon("M0 1v10l6-5zM6 1v10l6-5z")),
      key("end", "Go to the end (End)", icon("M9 1h2v10H9zM1 1v10l7-5z")),
      slider,
      where,
      source,
    ),
    h("div", { class: "kv-say" }, stepLine, eventLine),
  );

  let wasPlaying;
  function draw() {
    const { total, engine } = store.status;
    const frame = store.current;
    slider.max = Math.max(0, total - 1);
    slider.value = store.wanted ?? store.cursor;
    if (wasPlaying !== Boolean(store.playing)) {
      wasPlaying = Boolean(store.playing);
      put(playButton, icon(wasPlaying ? PAUSE : PLAY), wasPlaying ? "pause" : "play");
    }
    put(where, frame && `event ${number(store.cursor)} of ${number(total - 1)}`);
    const whole = store.first === 0 && store.last >= total - 1;
    const saved = whole
      ? "saved, no kernel"
      : `saved: events ${number(store.first)}–${number(store.last)}, no kernel`;
    put(source, store.link ? (engine ? "● live engine" : "recorded") : saved);

    const summary = store.summaries.get(`${frame?.step}/${frame?.rank}`);
    const title =
      frame?.step === undefined
        ? "No step"
        : `Step ${frame.step}${rankCount(store) > 1 ? `, rank ${frame.rank}` : ""}`;
    put(
      stepLine,
      h("b", null, title),
      h(
        "span",
        { title: summary },
        summary ?? (frame?.step === undefined ? "Outside the engine's steps." : ""),
      ),
    );
    stepLine.classList.toggle("kv-lead", store.grain === "step");
    eventLine.classList.toggle("kv-lead", store.grain === "event");
    eventLine.classList.toggle("kv-notice", Boolean(store.notice));
    if (store.wanted !== undefined)
      put(
        eventLine,
        h("b", null, "Note"),
        h("span", null, `Waiting for the kernel to send event ${number(store.wanted)}…`),
      );
    else if (store.notice) put(eventLine, h("b", null, "Note"), h("span", null, store.notice));
    else if (!frame)
      put(eventLine, h("b"), h("span", null, store.loaded ? "Nothing has been recorded yet." : "Loading…"));
    else
      put(
        eventLine,
        h("b", null, frame.op),
        h("span", { title: frame.say }, frame.say, " ", frame.at && h("code", null, frame.at)),
      );
  }
  return { element, draw };
}
