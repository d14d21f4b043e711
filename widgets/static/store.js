// What the panes of one debugger share: a window of frames, the rows at the cursor, and the selection.
import { clamp } from "./dom.js";
import { Rows, bytesOf } from "./rows.js";

/** A window that someone is waiting for comes as plain JSON, which is quicker to open. */
function unpack(text) {
  if (text.startsWith("{")) return JSON.parse(text);
  return new Response(new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

class Store {
  status = { total: 0, findings: [], gaps: [], notObserved: [], breakpoints: [] };
  selection = {};
  grain = "step"; // whether the last move was by "event" or by "step", which sets what is highlighted
  notice = "";
  failed = false; // whether the notice tells of an error
  link = null; // to the kernel, if there is one
  loaded = false;
  stepped = false; // whether the log has steps
  asked; // the question last put about the selection
  ops = new Set(); // the kinds of event seen so far, which say what the log records
  listeners = new Set();
  wanted; // an event that the kernel has yet to send
  theme; // a new object whenever the page's colours may have changed
  overview; // block statuses outside the window
  #atEnd = true;
  #offer = {}; // the latest window and tail
  #held; // the window that the frames came from
  #queue = Promise.resolve();
  #scheduled = false;
  #drawn = false; // in this frame
  #onward = false; // whether the wanted event only begins the step to whose end the cursor is going

  constructor() {
    this.#reset(0);
  }

  get cursor() {
    return this.first + this.applied - 1;
  }

  get last() {
    return this.first + this.frames.length - 1;
  }

  /** Whether the browser holds every event. */
  get whole() {
    return this.first === 0 && this.last >= this.status.total - 1;
  }

  get current() {
    return this.frame(this.cursor);
  }

  frame(index) {
    return this.frames[index - this.first];
  }

  table(name) {
    return this.rows.table(name);
  }

  /** Take in state from the kernel or the saved notebook, in the order given. `cursor` may be absent. */
  receive({ _window, _tail, _status, cursor, selection }) {
    return this.after(async () => {
      if (!_window) return;
      const offer = { ...this.#offer, _window, _tail };
      if (_window !== this.#offer._window) offer.whole = await unpack(_window);
      if (_tail !== this.#offer._tail) offer.tail = _tail && (await unpack(_tail));
      this.#offer = offer;
      if (this.loaded && _status.era !== this.status.era)
        [this.#held, this.#atEnd, this.overview] = [undefined, true];
      this.status = { ...this.status, ..._status };
      this.selection = selection ?? this.selection;
      // A running engine drags the cursor along, but not away from someone who has stepped back.
      const following = cursor === _status.followed;
      if (cursor >= 0 && (this.#atEnd || !following)) {
        if (cursor !== this.cursor) Object.assign(this, { grain: following ? "step" : "event", notice: "" });
        this.wanted = cursor;
        this.#atEnd = cursor >= this.status.total - 1;
      }
      this.#settle();
      this.loaded = true;
      this.#drawNow();
    });
  }

  /** Run `task` once all that has been received is in place. */
  after(task) {
    this.#queue = this.#queue
      .then(task)
      .catch((error) => this.say(`The view could not load: ${error}`, true));
    return this.#queue;
  }

  moveTo(index, grain = "event") {
    index = clamp(index, 0, this.status.total - 1);
    this.#atEnd = index === this.status.total - 1;
    this.#onward = grain === "step" && this.stepped && index === this.last + 1;
    Object.assign(this, { wanted: index, grain, notice: "" });
    this.#settle();
    if (this.wanted !== undefined && !this.link) {
      this.#seek(index);
      this.wanted = undefined;
      this.say("That is outside the saved range. Run the cell again to see all events.");
    }
    // A busy kernel may hear this much later, when the end is elsewhere.
    this.link?.share({ cursor: this.#atEnd ? -1 : index }, this.wanted !== undefined);
    this.#drawNow();
  }

  select(selection) {
    Object.assign(this, { selection, asked: undefined });
    this.link?.share({ selection }, Boolean(this.rows.partial));
    this.#drawNow();
  }

  showFinding(number) {
    const { index, selection } = this.status.findings[number];
    this.moveTo(index);
    this.select(selection);
  }

  say(notice, failed = false) {
    Object.assign(this, { notice, failed });
    this.redraw();
  }

  /** The index one event, or one step's end, away from the cursor. It may lie outside the window. */
  neighbour(direction, grain) {
    if (!this.stepped) grain = "event"; // a log need not have steps
    const stops = (i) =>
      grain === "event"
        ? !this.frame(i).silent
        : i === this.last || this.frame(i).step !== this.frame(i + 1).step;
    let index = this.cursor + direction;
    while (this.frame(index) && !stops(index)) index += direction;
    return index;
  }

  /** The frames whose effects are highlighted: the cursor's, or all of its step so far. */
  recent() {
    const frame = this.current;
    if (!frame) return [];
    let start = this.applied - 1;
    const wholeStep = this.grain === "step" && frame.step !== undefined;
    while (wholeStep && start > 0 && this.frames[start - 1].step === frame.step) start -= 1;
    return this.frames.slice(start, this.applied);
  }

  redraw() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    requestAnimationFrame(() => {
      this.#scheduled = false;
      for (const listener of this.listeners) listener();
    });
  }

  /** The wait for the next frame is time in which to draw. Further moves before it are drawn together. */
  #drawNow() {
    if (this.#drawn === true) return this.redraw();
    this.#drawn ||= Promise.resolve().then(() => {
      this.#drawn = true;
      requestAnimationFrame(() => (this.#drawn = false));
      for (const listener of this.listeners) listener();
    });
    return undefined;
  }

  /** Go where the cursor is wanted, once frames for it are here. A window without that event can wait. */
  #settle() {
    const { whole, tail } = this.#offer;
    if (!whole) return;
    const target = this.#atEnd ? this.status.total - 1 : (this.wanted ?? this.cursor);
    const part = tail || whole;
    if (
      whole !== this.#held &&
      (!this.#held || (target >= whole.first && target < part.first + part.frames.length))
    ) {
      this.#held = whole;
      this.#reset(whole.first, whole.partial);
      this.#extend(whole);
    }
    if (tail && whole === this.#held) this.#extend(tail);
    const here = target <= this.last && (target >= this.first || target < 0);
    if (here) this.#seek(target);
    this.wanted = here ? undefined : target;
    if (here && this.#onward) {
      this.#onward = false;
      if (this.current?.step === this.frame(target + 1)?.step) this.moveTo(this.neighbour(1, "step"), "step");
    }
  }

  #reset(first, partial) {
    Object.assign(this, { first, frames: [], applied: 0, base: [], rows: new Rows(partial) });
    Object.assign(this, { summaries: new Map(), timings: new Map(), landings: new Map() });
  }

  /** No frame that is here already has touched the new rows of the base, so they hold at the cursor too. */
  #extend({ first, frames, summaries, base, rows = 0 }) {
    for (const patch of base.slice(this.base.length - rows)) {
      this.base.push(patch);
      this.rows.patch(patch);
    }
    for (const frame of frames.slice(this.last + 1 - first)) {
      this.frames.push(frame);
      this.ops.add(frame.op);
      this.stepped ||= frame.step !== undefined;
      if (frame.timing) this.timings.set(frame.timing[0], frame.timing.slice(1));
      for (const copy of frame.landed ?? []) this.landings.set(copy, this.last);
    }
    for (const [step, rank, sentence] of summaries) this.summaries.set(`${step}/${rank}`, sentence);
  }

  #seek(index) {
    const target = clamp(index - this.first + 1, Math.min(1, this.frames.length), this.frames.length);
    for (; this.applied < target; this.applied += 1) {
      const frame = this.frames[this.applied];
      frame.undo = frame.patches?.map((patch) => this.rows.patch(patch));
    }
    for (; this.applied > target; this.applied -= 1) {
      for (const patch of this.frames[this.applied - 1].undo?.toReversed() ?? []) this.rows.patch(patch);
    }
  }
}

/** Each output brings its own copy of this code, so the stores meet on the page. */
export function storeFor(key) {
  const stores = (globalThis.kvscopeStores ??= new Map());
  if (!stores.has(key)) stores.set(key, new Store());
  return stores.get(key);
}
