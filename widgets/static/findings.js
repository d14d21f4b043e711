// The checks' findings, and what they could not see. A click moves every pane to the place.
import { h, put, memo, plural, reveal } from "./dom.js";
import { toolbar } from "./toolbar.js";

/** A `brief` bar says nothing of the checks unless they found something. */
export function findingsBar(store, brief) {
  const list = h("div", { class: "kv-finding-list" });
  const verdict = h("summary");
  const unseen = h("ul");
  const details = h("details", null, verdict, unseen);
  const element = h(
    "div",
    { class: "kv-findings" },
    h("div", { class: "kv-findings-head" }, details, toolbar(store)),
    list,
  );

  const site = ({ index, role, stream, step, text, at }) =>
    h(
      "div",
      { class: "kv-site", tip: `Go to event ${index}`, onclick: () => store.moveTo(index) },
      h("b", null, role),
      h("span", null, stream ?? "host"),
      h("span", null, step === null ? `event ${index}` : `step ${step}`),
      h("span", null, text),
      h("code", null, at),
    );

  function row({ kind, headline, sites, details }, number) {
    const open = store.selection.finding === number;
    const go = () => (open ? store.select({}) : store.showFinding(number));
    return h(
      "div",
      { class: ["kv-finding", open && "kv-open"], "data-kind": kind },
      h(
        "button",
        {
          type: "button",
          "aria-expanded": String(open),
          tip: open ? "Close" : "Show this in the panes (N)",
          onclick: go,
        },
        `⚠ ${headline}`,
      ),
      open && [h("div", { class: "kv-sites" }, sites.map(site)), h("p", null, details.join("\n"))],
    );
  }

  const show = memo(() => {
    const { findings, found = 0, ignored, notObserved, notes = [], checking, caveat } = store.status;
    put(
      list,
      notes.map((note) => h("p", { class: "kv-note" }, `Note: ${note}.`)),
      caveat && h("p", { class: "kv-caveat", tip: caveat }, caveat),
      findings.map(row),
    );
    reveal(list, list.querySelector(".kv-open"));
    const parts = [
      checking || (found ? plural(found, "finding") : "No findings"),
      found > findings.length && `the first ${findings.length} are listed`,
      ignored && `${ignored} ignored`,
      notObserved.length && `${plural(notObserved.length, "thing")} could not be checked`,
    ];
    put(verdict, parts.filter(Boolean).join("; "));
    put(
      unseen,
      notObserved.map((sentence) => h("li", null, sentence)),
    );
    details.classList.toggle("kv-plain", !notObserved.length);
    details.hidden = !store.loaded || (brief && !found);
  });
  const describe = memo(({ findings, found, ignored, notObserved, notes, checking, caveat }, open, loaded) =>
    show(JSON.stringify([findings, found, ignored, notObserved, notes, checking, caveat]), open, loaded),
  );
  return { element, draw: () => describe(store.status, store.selection.finding, store.loaded) };
}
