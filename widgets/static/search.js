// Finding a request, a block, a step or any text, among the events that the browser holds.
import { h, put, number, reveal, visible } from "./dom.js";
import { describeBlock } from "./focus.js";
import { nodeName } from "./python.js";

const EACH = 6;

function* places(store, query) {
  const [, word, digits] = query.match(/^(.*?)\s*(?:block\s*)?(\d[\d,]*)$/) ?? [];
  if (!digits) return;
  const n = Number(digits.replaceAll(",", ""));
  for (const [pool, { blocks }] of store.table("pools")) {
    if (n < blocks && pool.toLowerCase().startsWith(word))
      yield { kind: "block", text: describeBlock(store, pool, n), selection: { pool, block: n } };
  }
  const end = store.frames.findLastIndex((frame) => frame.step === n);
  if (end >= 0 && "step".startsWith(word)) {
    const text = `${n}: ${store.summaries.get(`${n}/${store.frames[end].rank}`) ?? "go to its end"}`;
    yield { kind: "step", text, index: store.first + end, grain: "step" };
  }
  if (n < store.status.total && "event".startsWith(word))
    yield { kind: "event", text: `${number(n)}: ${store.frame(n)?.say ?? "go there"}`, index: n };
}

function* requests(store, holds) {
  const here = store.table("requests");
  for (const [request, { prompt, reply }] of here) {
    const text = `${request}: ${prompt.trim()}${reply}`;
    if (holds(text)) yield { kind: "request", text, selection: { request } };
  }
  for (const [i, { op, request, say }] of store.frames.entries()) {
    if (op === "request" && !here.has(request) && holds(say))
      yield { kind: "request", text: say, index: store.first + i, selection: { request } };
  }
}

function* contents(store, holds) {
  for (const pool of store.table("pools").keys()) {
    for (const [block, { pieces }] of store.table(`blocks/${pool}`)) {
      if (holds(pieces.join("")))
        yield { kind: "block", text: `${pool} ${block}: ${pieces.join("")}`, selection: { pool, block } };
    }
  }
  for (const [node, { pieces, copies }] of store.table("nodes")) {
    const text = `${nodeName(node)}: ${pieces.join("")}`;
    if (copies.every(([, block]) => block === null) && holds(text))
      yield { kind: "node", text, selection: { node } };
  }
}

/** From the cursor on, and then round from the start. */
function* events(store, holds) {
  for (let i = 0; i < store.frames.length; i += 1) {
    const at = (store.applied + i) % store.frames.length;
    const { silent, say } = store.frames[at];
    if (!silent && holds(say))
      yield { kind: "event", text: `${number(store.first + at)}: ${say}`, index: store.first + at };
  }
}

/** The text from a little before the match, with the match marked. */
function excerpt(text, query) {
  const at = text.toLowerCase().indexOf(query);
  if (at < 0) return visible(text);
  const lead = at > 60 ? `${text.slice(0, 20)}… ${text.slice(at - 30, at)}` : text.slice(0, at);
  const end = at + query.length;
  return [visible(lead), h("mark", null, visible(text.slice(at, end))), visible(text.slice(end))];
}

export function searchBox(store) {
  let [hits, active] = [[], 0];
  const query = () => input.value.trim().toLowerCase();
  const input = h("input", {
    type: "search",
    placeholder: "Find a request, block or text   /",
    "aria-label": "Search",
    oninput: look,
    onfocus: look,
    onblur: () => (list.hidden = true),
    onkeydown: key,
  });
  // Pressing a result must not take the focus, or the list would close before the click.
  const keep = (event) => event.preventDefault();
  const list = h("div", { class: "kv-results kv-popup", role: "listbox", hidden: "", onmousedown: keep });
  const element = h("div", { class: "kv-search" }, input, list);
  const leave = () => element.closest(".kvscope").focus({ preventScroll: true });

  function show(found, nothing) {
    [hits, active] = [found, 0];
    const row = (hit) =>
      h(
        "div",
        { role: "option", "data-kind": hit.kind, onclick: () => pick(hit) },
        h("i", null, hit.kind),
        h("span", null, excerpt(hit.text, query())),
      );
    put(list, hits.map(row), hits.every((hit) => hit.ask) && h("p", { class: "kv-muted" }, nothing));
    list.hidden = false;
    highlight(0);
  }
  function highlight(move) {
    const rows = list.querySelectorAll("[role=option]");
    active = (active + move + rows.length) % rows.length;
    rows.forEach((row, i) => (row.ariaSelected = String(i === active)));
    reveal(list, rows[active]);
  }
  function look() {
    const wanted = query();
    if (!wanted) return show([], "Type a request's name, some words, “device 12”, “step 8” or “event 300”.");
    const holds = (text) => text.toLowerCase().includes(wanted);
    const kinds = [places(store, wanted), ...[requests, contents, events].map((find) => find(store, holds))];
    const found = kinds.flatMap((some) => some.take(EACH).toArray());
    if (store.link) found.push({ kind: "more", text: "Search every prompt and reply in full", ask: true });
    const range = store.whole ? "" : ` in events ${number(store.first)}–${number(store.last)}`;
    return show(found, `Nothing matches${range}.`);
  }
  async function pick({ ask, index, grain, selection }) {
    if (ask) {
      const wanted = query();
      show([], "Searching…");
      const { hits = [] } = await store.link.ask({ do: "search", query: wanted });
      if (wanted === query() && !list.hidden) show(hits, "No prompt or reply in the trace holds that.");
      return;
    }
    if (index !== undefined) store.moveTo(index, grain);
    if (selection) store.select(selection);
    leave();
  }
  function key(event) {
    const action = {
      ArrowDown: () => highlight(1),
      ArrowUp: () => highlight(-1),
      Enter: () => hits[active] && pick(hits[active]),
      Escape: leave,
    }[event.key];
    if (!action || event.shiftKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
  return element;
}
