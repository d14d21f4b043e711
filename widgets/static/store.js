// What the panes of one debugger share: a window of frames, the rows at the cursor, and the selection.
// Python computed every patch; this applies and undoes them.
import { clamp } from "./dom.js";

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

class Store {
  status = { total: 0, findings: [], notObserved: [], breakpoints: [] };
  selection = {};
  grain = "step"; // whether the last move was by "event" or by "step", which sets what is highlighted
  notice = "";
  link = null; // to the kernel, if there is one
  loaded = false;
  version = 0; // counts changes to rows and selection, for panes that cache
  listeners = new Set();
  #texts = {};
  #queue = Promise.resolve();
  #scheduled = false;

  constructor() {
    this.#reset(0);
  }

  get cursor() {
    return this.first + this.applied - 1;
  }

  get last() {
    return this.first + this.frames.length - 1;
  }

  get current() {
    return this.frame(this.cursor);
  }

  frame(index) {
    return this.frames[index - this.first];
  }

  table(name) {
    if (!this.tables.has(name)) this.tables.set(name, new Map());
    return this.tables.get(name);
  }

  /** Take in state from the kernel or the saved notebook, in the order given. `cursor` may be absent. */
  receive({ _window, _tail, _status, cursor, selection }) {
    return this.after(async () => {
      const whole = _window && _window !== this.#texts.window && (await unpack(_window));
      const tail = _tail && (whole || _tail !== this.#texts.tail) && (await unpack(_tail));
      const [before, atEnd] = [this.cursor, !this.loaded || this.cursor >= this.status.total - 1];
      this.#texts = { window: _window, tail: _tail };
      if (whole) {
        this.#reset(whole.first);
        for (const patch of whole.base) this.#patch(patch);
        this.#extend(whole);
      }
      if (tail) this.#extend(tail);
      this.status = { ...this.status, ..._status };
      this.selection = selection ?? this.selection;
      // A running engine drags the cursor along, but not away from someone who has stepped back.
      const following = cursor === _status.followed;
      const moved = cursor !== undefined && cursor !== before && (atEnd || !following);
      if (moved) this.grain = following ? "step" : "event";
      if (moved || (this.wanted >= this.first && this.wanted <= this.last)) {
        this.#seek(moved ? cursor : this.wanted);
        this.wanted = undefined;
      } else this.#seek(before);
      this.loaded = this.#texts.window !== "";
      this.changed();
    });
  }

  /** Run `task` once all that has been received is in place. */
  after(task) {
    this.#queue = this.#queue.then(task).catch((error) => this.say(`The view could not load: ${error}`));
    return this.#queue;
  }

  moveTo(index, grain = "event") {
    index = clamp(index, 0, this.status.total - 1);
    const held = index >= this.first && index <= this.last;
    this.grain = grain;
    this.notice =
      held || this.link ? "" : "That is outside the saved range. Run the cell again to see all events.";
    this.wanted = held ? undefined : index;
    if (held || !this.link) this.#seek(index);
    this.link?.share({ cursor: index });
    this.changed();
  }

  select(selection) {
    this.selection = selection;
    this.link?.share({ selection });
    this.changed();
  }

  say(notice) {
    this.notice = notice;
    this.changed();
  }

  /** The index one event, or one step's end, away from the cursor. It may lie outside the window. */
  neighbour(direction, grain) {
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

  changed() {
    this.version += 1;
    this.redraw();
  }

  redraw() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    requestAnimationFrame(() => {
      this.#scheduled = false;
      for (const listener of this.listeners) listener();
    });
  }

  #reset(first) {
    Object.assign(this, {
      first,
      frames: [],
      applied: 0,
      tables: new Map(),
      treeVersion: (this.treeVersion ?? 0) + 1,
    });
    Object.assign(this, { summaries: new Map(), timings: new Map(), landings: new Map() });
  }

  #extend({ first, frames, summaries }) {
    for (const frame of frames.slice(this.last + 1 - first)) {
      this.frames.push(frame);
      if (frame.timing) this.timings.set(frame.timing[0], frame.timing.slice(1));
      for (const copy of frame.landed ?? []) this.landings.set(copy, this.last);
    }
    for (const [step, rank, sentence] of summaries) this.summaries.set(`${step}/${rank}`, sentence);
  }

  #seek(index) {
    const target = clamp(index - this.first + 1, Math.min(1, this.frames.length), this.frames.length);
    for (; this.applied < target; this.applied += 1) {
      const frame = this.frames[this.applied];
      frame.undo = frame.patches?.map((patch) => this.#patch(patch));
    }
    for (; this.applied > target; this.applied -= 1) {
      for (const patch of this.frames[this.applied - 1].undo?.toReversed() ?? []) this.#patch(patch);
    }
  }

  /** Returns the patch that undoes it. */
  #patch([name, key, fields]) {
    const table = this.table(name);
    const old = table.get(key) ?? null;
    if (fields) table.set(key, old ? { ...old, ...fields } : fields);
    else table.delete(key);
    if (name.startsWith("blocks/")) {
      const totals = (table.totals ??= {});
      if (old) totals[old.status] -= 1;
      if (fields) totals[table.get(key).status] = (totals[table.get(key).status] ?? 0) + 1;
    }
    if (name === "nodes" && !(old && fields)) this.treeVersion += 1;
    return [name, key, old];
  }
}

/** Each output brings its own copy of this code, so the stores meet on the page. */
export function storeFor(key) {
  const stores = (globalThis.kvscopeStores ??= new Map());
  if (!stores.has(key)) stores.set(key, new Store());
  return stores.get(key);
}
