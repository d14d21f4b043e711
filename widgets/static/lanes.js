// Where each frame sits on the timeline: its lane, and its extent in pixels of issue order or in seconds.

const WIDTHS = { read: 36, write: 38, copy: 54, record: 16, wait: 16, sync: 16 };
const TICK = 7;

export function measure(store, mode) {
  const { frames } = store;
  const ranked = frames.some((frame) => frame.rank);
  // Work that no stream is known for still gets a lane: inferred accesses, and what a pool stores.
  const pooled = !Object.keys(WIDTHS).some((op) => store.ops.has(op));
  const own = (frame) => {
    if (frame.stream !== undefined) return frame.stream;
    if (frame.inferred) return `${frame.op === "copy" ? "copies" : "model"}${ranked ? `@${frame.rank}` : ""}`;
    return pooled ? frame.pool : undefined;
  };
  const key = (frame) => (own(frame) === undefined ? `0${frame.rank}` : `1${own(frame)}`);
  const firsts = new Map(frames.toReversed().map((frame) => [key(frame), frame]));
  const keys = [...firsts.keys()].sort().sort((a, b) => firsts.get(a).rank - firsts.get(b).rank);
  const host = pooled ? "log" : "host";
  const lanes = keys.map(
    (name) => own(firsts.get(name)) ?? (ranked ? `${host}@${firsts.get(name).rank}` : host),
  );
  const laneOf = frames.map((frame) => keys.indexOf(key(frame)));
  const [starts, ends, labels] = [[], [], []];
  const busyUntil = lanes.map(() => -Infinity);
  const lengths = [];
  let now = 0;
  frames.forEach((frame, i) => {
    if (mode === "order") {
      starts.push(now);
      now += frame.silent ? 0 : (WIDTHS[frame.op] ?? (pooled ? 12 : TICK));
      ends.push(now);
      return;
    }
    now = frame.t ?? now;
    // A stream reaches a record or a wait when its earlier work, and the awaited event, are done.
    const awaited = frame.op === "wait" ? (ends[frame.follows - store.first] ?? now) : now;
    const reached = frame.stream === undefined ? now : Math.max(now, awaited, busyUntil[laneOf[i]]);
    const timing = store.timings.get(frame.launch);
    const [start, end] = timing ?? [reached, reached];
    if (timing && frame.op !== "copy") {
      labels[i] = "forward pass";
      lengths.push(end - start);
    }
    starts.push(start);
    ends.push(end);
    busyUntil[laneOf[i]] = end;
  });
  const origin = starts.reduce((a, b) => Math.min(a, b), Infinity);
  const extent = ends.reduce((a, b) => Math.max(a, b), -Infinity) - origin || 1;
  const typical = lengths.length ? 5 * lengths.sort((a, b) => a - b)[lengths.length >> 1] : extent;
  const usable = mode === "order" ? frames.length > 0 : frames.some((frame) => frame.t !== undefined);
  return { pooled, lanes, laneOf, starts, ends, labels, origin, extent, typical, usable };
}
