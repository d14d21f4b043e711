// The checks' findings, and what they could not see. A click moves every pane to the place.
import { h, put, plural } from "./dom.js";

export function findingsBar(store) {
  const list = h("div", { class: "kv-finding-list" });
  const verdict = h("summary");
  const unseen = h("ul");
  const element = h("div", { class: "kv-findings" }, list, h("details", null, verdict, unseen));
  let shown;

  const site = ({ index, role, stream, step, text, at }) =>
    h(
      "div",
      { class: "kv-site", title: `Go to event ${index}`, onclick: () => store.moveTo(index) },
      h("b", null, role),
      h("span", null, stream ?? "host"),
      h("span", null, step === null ? `event ${index}` : `step ${step}`),
      h("span", null, text),
      h("code", null, at),
    );

  function row({ kind, headline, sites, details, index, selection }, number) {
    const open = store.selection.finding === number;
    const go = () => {
      store.moveTo(index);
      store.select(selection);
    };
    return h(
      "div",
      { class: ["kv-finding", open && "kv-open"], "data-kind": kind },
      h("button", { type: "button", title: "Show this in the panes", onclick: go }, `⚠ ${headline}`),
      open && [h("div", { class: "kv-sites" }, sites.map(site)), h("p", null, details.join("\n"))],
    );
  }

  function draw() {
    const { findings, found = 0, ignored, notObserved } = store.status;
    const key = JSON.stringify([findings, found, ignored, notObserved, store.selection.finding]);
    if (key === shown) return;
    shown = key;
    put(list, findings.map(row));
    const parts = [
      found ? plural(found, "finding") : "No findings",
      found > findings.length && `the first ${findings.length} are listed`,
      ignored && `${ignored} ignored`,
      notObserved.length && `${plural(notObserved.length, "thing")} could not be checked`,
    ];
    put(verdict, parts.filter(Boolean).join("; "));
    put(
      unseen,
      notObserved.map((sentence) => h("li", null, sentence)),
    );
  }
  return { element, draw };
}
