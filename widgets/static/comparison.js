// The verdict on two runs, and the link between the cursors of their views.
import { h, put, choice } from "./dom.js";
import { storeFor } from "./store.js";

const WAYS = [
  ["step", "by step"],
  ["request", "by request"],
  ["", "off"],
];

/** The other run's event for `index`. `pairs` are [own, other] events that correspond, in our order. */
function counterpart(pairs, index) {
  const at = pairs.findLastIndex(([own]) => own <= index);
  if (at < 0) return 0;
  const [[own, other], next] = [pairs[at], pairs[at + 1]];
  return Math.min(other + index - own, Math.max(other, (next?.[1] ?? Infinity) - 1));
}

export function mount(
  host,
  { verdict, reason, advice, names, rows, open, way: firstWay, facts, keys, links },
) {
  const stores = keys.map(storeFor);
  const seen = [];
  const ways = h("span");
  let pairs;

  function link(way) {
    const both = links[way] ?? [];
    pairs = way && [both, both.map((pair) => pair.toReversed())].map((p) => p.toSorted(([i], [j]) => i - j));
    put(ways, choice(WAYS, way, link));
  }

  function move(side, index, grain) {
    stores[side].moveTo(index, grain);
    seen[side] = stores[side].cursor; // so that the other does not follow in turn
  }

  function jump({ places }) {
    places.forEach(({ index, selection }, side) => {
      move(side, index);
      stores[side].select(selection);
    });
  }

  const buttons = rows.map((row) =>
    h(
      "button",
      {
        type: "button",
        "data-jump": row.what,
        disabled: !row.places,
        title: row.places && `Move both views to the first difference in ${row.what}`,
        "aria-pressed": String(row.what === open),
        onclick: () => jump(row),
      },
      row.places ? `First in ${row.what}` : row.what[0].toUpperCase() + row.what.slice(1),
    ),
  );

  stores.forEach((store, side) =>
    store.listeners.add(() => {
      if (!store.loaded) return;
      const moved = (seen[side] ?? store.cursor) !== store.cursor;
      seen[side] = store.cursor;
      if (moved && pairs) move(1 - side, counterpart(pairs[side], store.cursor), store.grain);
      rows.forEach(({ places }, number) => {
        const here = places?.every(({ index }, which) => index === stores[which].cursor);
        buttons[number].setAttribute("aria-pressed", String(Boolean(here)));
      });
    }),
  );

  const first = ({ words, places }, number) =>
    h(
      "div",
      { class: "kv-first" },
      h("p", null, buttons[number], h(places ? "b" : "i", null, words)),
      places?.map(({ text }, side) => h("p", null, h("b", { class: "kv-run" }, names[side]), text)),
    );
  const list = (items) => items.map((item) => h("li", null, item));
  link(firstWay);
  put(
    host,
    h(
      "div",
      { class: "kvscope kv-judged", "data-verdict": verdict },
      h("p", { class: "kv-reason" }, h("strong", null, verdict), reason[0].toUpperCase() + reason.slice(1)),
      advice && h("p", null, h("b", null, "To settle it: "), advice),
      rows.map(first),
      h(
        "div",
        { class: "kv-notes" },
        facts.map(([title, items]) => h("div", null, h("b", null, title), h("ul", null, list(items)))),
      ),
      h(
        "div",
        { class: "kv-heads" },
        h("b", { class: "kv-run" }, names[0]),
        h("p", null, h("b", { class: "kv-run" }, names[1]), h("i", null, "Link the cursors"), ways),
      ),
    ),
  );
}
