// The block table pane: each request's logical blocks, and every pool's physical ones.
import {
  h,
  put,
  cache,
  clamp,
  hold,
  keep,
  number,
  plural,
  empty,
  reveal,
  shortened,
  visible,
} from "./dom.js";
import { activity, focusOf, lacks } from "./focus.js";
import { poolGrid } from "./grid.js";
import { residency } from "./residency.js";

const SHOWN_REQUESTS = 100;
const SHOWN_ENTRIES = 48;
const SINGLY = 16;

const byArrival = ([, a], [, b]) => a.order - b.order;

/** A short table entry by entry, and a long one as runs of neighbours: [logical, physical, length, last]. */
function stretches(table, own) {
  const runs = [];
  table.forEach((block, logical) => {
    const last = runs.at(-1);
    const joins = table.length > SINGLY && last && logical !== own && last[0] !== own;
    const follows = joins && last[0] + last[2] === logical && Math.abs(block - last[3]) === 1;
    if (block < 0) return;
    if (follows && Math.abs(block - last[1]) === last[2]) last.splice(2, 2, last[2] + 1, block);
    else runs.push([logical, block, 1, block]);
  });
  return runs;
}

/** A number that changes with the status or the mark of any block in a request's tables. */
function shading(store, { tables }, marks) {
  let sum = 0;
  for (const [pool, table] of tables) {
    const [{ array }, marked] = [store.rows.codes(pool), marks.get(pool)];
    for (const block of table)
      sum = (Math.imul(sum, 31) + (array[block] ?? 0) + 4 * (marked.get(block) === "changed")) | 0;
  }
  return sum;
}

function requestRow(store, name, request, focus, marks, active) {
  const entries = request.tables.flatMap(([pool, table]) => {
    const size = store.table("pools").get(pool).blockSize;
    const own = focus.request === name ? Math.floor(focus.position / size) : NaN;
    const runs = stretches(table, own);
    const anchor = own >= 0 ? runs.findIndex(([logical]) => logical >= own) : runs.length;
    const first = clamp(anchor - SHOWN_ENTRIES / 2, 0, Math.max(0, runs.length - SHOWN_ENTRIES));
    const cells = runs.slice(first, first + SHOWN_ENTRIES).map(([logical, block, length, last]) => {
      const status = store.rows.codes(pool).status(last);
      const [from, to] =
        length > 1 ? [`${logical}–${logical + length - 1}`, `${block}–${last}`] : [logical, block];
      const chosen = focus.pool === pool && (focus.block - block) * (focus.block - last) <= 0;
      return h(
        "span",
        {
          class: ["kv-entry", chosen && "kv-selected"],
          "data-status": status,
          "data-mark": marks.get(pool).get(last) === "changed" && "changed",
          tip: `${name}: logical block ${from} is ${pool} block ${to} (${status})`,
          onclick: (event) => {
            event.stopPropagation();
            store.select({ request: name, position: logical * size });
          },
        },
        h("i", null, `${from}→`),
        String(to),
      );
    });
    const more = (some) =>
      some.length > 0 && h("i", null, `${number(some.reduce((n, run) => n + run[2], 0))} more`);
    return h("span", { class: "kv-table" }, [
      request.tables.length > 1 && h("i", null, pool),
      more(runs.slice(0, first)),
      cells,
      more(runs.slice(first + SHOWN_ENTRIES)),
    ]);
  });
  const mapped = request.tables.some(([, table]) => table.length);
  const status = { stop: "done", length: "done", abort: "aborted" }[request.status] ?? request.status;
  return h(
    "div",
    {
      class: [
        "kv-request",
        focus.request === name && "kv-selected",
        active && "kv-active",
        request.finished && "kv-done",
      ],
      "data-request": name,
      tip: `${name}: ${request.prompt.trim()}${request.reply && `\n→ ${request.reply.trim()}`}`,
      onclick: () => store.select({ request: name }),
    },
    h("b", null, shortened(name, 12)),
    h("span", { class: "kv-muted" }, status),
    h(
      "span",
      { class: "kv-entries" },
      mapped ? entries : h("q", null, visible(request.reply || request.prompt).trim()),
    ),
  );
}

export function blocksPane(store, tools) {
  const requests = h("div", { class: "kv-request-list" });
  const heading = h(
    "h5",
    null,
    "Requests",
    h("span", { class: "kv-muted" }, "logical block → physical block"),
  );
  const pools = h("div", { class: "kv-ranks" });
  const element = h("div", { class: "kv-blocks kv-scroll" }, h("div", null, heading, requests, pools));
  const grids = new Map();
  const key = (mark) => h("span", null, h("span", { class: "kv-key", "data-mark": mark }), ` ${mark}`);
  const legend = h(
    "span",
    { class: "kv-legend" },
    key("changed"),
    key("read"),
    h("span", null, "×n references"),
  );
  put(tools, legend);

  const round = cache();
  let [revealed, seen] = [];

  function draw({ width }) {
    const focus = focusOf(store);
    const names = [...store.table("pools").keys()];
    const marks = new Map(names.map((name) => [name, activity(store, name)]));
    const active = new Set(store.recent().map((frame) => frame.request));
    const all = [...store.table("requests")].sort(byArrival);
    // Those in play come first, then the unfinished, then a few of the finished while there is room.
    const urgency = ([name, row]) => (name === focus.request || active.has(name) ? 0 : row.finished ? 2 : 1);
    const wanted = all.filter((entry) => urgency(entry) < 2).length;
    const shown = all
      .toReversed()
      .sort((a, b) => urgency(a) - urgency(b))
      .slice(0, clamp(wanted, 3, SHOWN_REQUESTS))
      .sort(byArrival);
    const numbered = names.some((name) => store.table("pools").get(name).numbered);
    const absent = `${lacks(store, numbered || !names.length ? "requests" : "requests or block numbers")}, so there are no block tables.`;
    heading.hidden = !(shown.length || store.ops.has("request"));
    legend.hidden = !numbered;
    const each = round();
    const note = (text) => each(null, [text], () => empty(text));
    const drawRow = ([name, row]) => {
      const own = [
        focus.request === name && (focus.position ?? -1),
        focus.pool,
        focus.block,
        active.has(name),
      ];
      const looks = [row, shading(store, row, marks), ...own];
      return each(name, looks, () => requestRow(store, name, row, focus, marks, active.has(name)));
    };
    keep(requests, [
      shown.map(drawRow),
      wanted > SHOWN_REQUESTS && note(`and ${plural(wanted - SHOWN_REQUESTS, "more request")}`),
      !shown.length && note(store.ops.has("request") ? "None has arrived at this point." : absent),
    ]);

    for (const name of names) {
      const build = store.table("pools").get(name).numbered ? poolGrid : residency;
      if (!grids.has(name)) grids.set(name, build(store, name));
    }
    if (names.length !== pools.querySelectorAll(".kv-pool").length) {
      const ranks = [...Map.groupBy(names, (name) => store.table("pools").get(name).rank)].sort(
        ([a], [b]) => a - b,
      );
      const column = ([rank, own]) =>
        h(
          "div",
          null,
          ranks.length > 1 && h("h5", { class: "kv-rank" }, `Rank ${rank}`),
          own.map((name) => grids.get(name).element),
        );
      put(pools, ranks.map(column));
    }
    for (const name of names) grids.get(name).draw(focus, marks.get(name), `${width}/${names.length}`);

    return () => {
      hold(element, width, element.firstChild.offsetHeight);
      reveal(
        requests,
        requests.querySelector(".kv-request.kv-selected") ?? requests.querySelector(".kv-active"),
      );
      const place = `${focus.pool}/${focus.block}`;
      if (place !== revealed) reveal(element, pools.querySelector(".kv-selected"));
      else if (store.cursor !== seen && store.grain === "event")
        reveal(element, pools.querySelector("[data-mark=changed]"));
      [revealed, seen] = [place, store.cursor];
    };
  }
  return { element, draw };
}
