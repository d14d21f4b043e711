// Every change of a block's status in a long trace, so that a map can be drawn before the kernel has answered.
import { firstAtLeast } from "./dom.js";
import { Codes } from "./rows.js";

const words = (view) =>
  new Uint32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));

function poolOverview(events, ends, changes) {
  let highest = 0;
  for (let i = 0; i < changes.length; i += 1) highest = Math.max(highest, changes[i]);
  const array = new Uint8Array((highest >>> 2) + 1);
  const gap = Math.max(1 << 16, array.length);
  const replay = (into, from, to) => {
    for (let i = from; i < to; i += 1) into[changes[i] >>> 2] = changes[i] & 3;
    return into;
  };
  const saved = [array];
  for (let at = gap; at <= changes.length; at += gap) saved.push(replay(saved.at(-1).slice(), at - gap, at));
  let [shown, codes] = [];
  return (index) => {
    const stop = ends[firstAtLeast(events, index + 1) - 1] ?? 0;
    if (stop !== shown)
      codes = new Codes(replay(saved[Math.floor(stop / gap)].slice(), stop - (stop % gap), stop));
    shown = stop;
    return codes;
  };
}

/** Gives a function from a pool and an event to its codes, or to nothing if it does not know them. */
export function overview({ pools, events }, buffers) {
  const known = new Map(
    pools.map((pool, i) => [pool, poolOverview(...buffers.slice(3 * i, 3 * i + 3).map(words))]),
  );
  return (pool, index) => (index < events ? known.get(pool)?.(index) : undefined);
}
