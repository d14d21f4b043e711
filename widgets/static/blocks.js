// The block table pane: each request's logical blocks, and every pool's physical ones.
import { h, put, clamp, number, plural, empty, reveal, visible } from "./dom.js";
import { activity, focusOf } from "./focus.js";
import { poolGrid } from "./grid.js";

const SHOWN_REQUESTS = 100;
const SHOWN_ENTRIES = 48;

const byArrival = ([, a], [, b]) => a.order - b.order;

function requestRow(store, name, request, focus, marks, active) {
  const entries = request.tables.flatMap(([pool, table]) => {
    const size = store.table("pools").get(pool).blockSize;
    const anchor =
      focus.request === name && focus.position !== undefined ? focus.position / size : table.length;
    const first = Math.max(0, Math.min(table.length - SHOWN_ENTRIES, Math.floor(anchor - SHOWN_ENTRIES / 2)));
    const cells = table.slice(first, first + SHOWN_ENTRIES).map((block, i) => {
      if (block < 0) return null;
      const status = store.table(`blocks/${pool}`).get(block)?.status ?? "free";
      return h(
        "span",
        {
          class: ["kv-entry", focus.pool === pool && focus.block === block && "kv-selected"],
          "data-status": status,
          "data-mark": marks.get(pool).get(block) === "changed" && "changed",
          title: `${name}'s logical block ${first + i} is ${pool} block ${block} (${status})`,
          onclick: (event) => {
            event.stopPropagation();
            store.select({ request: name, position: (first + i) * size });
          },
        },
        h("i", null, `${first + i}→`),
        String(block),
      );
    });
    const more = (count) => count > 0 && h("i", null, `${number(count)} more`);
    return h("span", { class: "kv-table" }, [
      request.tables.length > 1 && h("i", null, pool),
      more(first),
      cells,
      more(table.length - first - SHOWN_ENTRIES),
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
      title: `${name}: ${request.prompt} ⟶${request.reply}`,
      onclick: () => store.select({ request: name }),
    },
    h("b", null, name),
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
  const element = h("div", { class: "kv-blocks kv-scroll" }, heading, requests, pools);
  const grids = new Map();
  put(
    tools,
    h("span", { class: "kv-muted" }, h("span", { class: "kv-key", "data-mark": "changed" }), " changed"),
    h("span", { class: "kv-muted" }, h("span", { class: "kv-key", "data-mark": "read" }), " read"),
    h("span", { class: "kv-muted" }, "×n references"),
  );

  let [revealed, seen] = [];
  function draw() {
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
    put(
      requests,
      shown.map(([name, row]) => requestRow(store, name, row, focus, marks, active.has(name))),
      wanted > SHOWN_REQUESTS && empty(`and ${plural(wanted - SHOWN_REQUESTS, "more request")}`),
      !shown.length && empty("None yet."),
    );
    reveal(
      requests,
      requests.querySelector(".kv-request.kv-selected") ?? requests.querySelector(".kv-active"),
    );

    for (const name of names) if (!grids.has(name)) grids.set(name, poolGrid(store, name));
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
    for (const name of names) grids.get(name).draw(focus, marks.get(name));

    const place = `${focus.pool}/${focus.block}`;
    if (place !== revealed) reveal(element, pools.querySelector(".kv-selected"));
    else if (store.cursor !== seen && store.grain === "event")
      reveal(element, pools.querySelector("[data-mark=changed]"));
    [revealed, seen] = [place, store.cursor];
  }
  return { element, draw };
}
