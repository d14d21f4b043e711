// The verdict, the findings, and what the checks could not see. A click moves every pane to a finding.
import { h, put, memo, number, plural, reveal } from "./dom.js";
import { toolbar } from "./toolbar.js";

const SIGNS = { clean: "✓", findings: "✗", incomplete: "⚠", failed: "⚠", checking: "…", unstarted: "○" };

export function findingsBar(store) {
  const list = h("div", { class: "kv-finding-list" });
  const summary = h("summary");
  const unseen = h("ul");
  const details = h("details", null, summary, unseen);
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

  function row({ kind, headline, sites, details }, place) {
    const open = store.selection.finding === place;
    const go = () => (open ? store.select({}) : store.showFinding(place));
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
    const { verdict, headline, unstarted, findings, found, gaps, notObserved, caveat } = store.status;
    const calm = unstarted && verdict === "incomplete";
    const tone = calm ? "unstarted" : verdict;
    element.dataset.verdict = tone;
    put(
      list,
      !calm && gaps.map((gap) => h("p", { class: "kv-gap" }, gap)),
      caveat && h("p", { class: "kv-caveat", tip: caveat }, caveat),
      findings.map(row),
    );
    reveal(list, list.querySelector(".kv-open"));
    const asides = [
      found > findings.length && `the first ${number(findings.length)} are listed`,
      notObserved.length && `${plural(notObserved.length, "thing")} not observed`,
    ];
    put(
      summary,
      `${SIGNS[tone]} `,
      calm && "The engine has not run yet. ",
      h("span", { class: "kv-headline" }, headline),
      asides.filter(Boolean).map((aside) => h("i", null, ` · ${aside}`)),
    );
    put(
      unseen,
      notObserved.map((sentence) => h("li", null, sentence)),
    );
    details.classList.toggle("kv-plain", !notObserved.length);
    details.hidden = !store.loaded;
  });
  const describe = memo(({ headline, unstarted, findings, gaps, notObserved, caveat }, open, loaded) =>
    show(JSON.stringify([headline, unstarted, findings, gaps, notObserved, caveat]), open, loaded),
  );
  return { element, draw: () => describe(store.status, store.selection.finding, store.loaded) };
}
