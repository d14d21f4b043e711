// Python that comes back to what the view shows.
import { focusOf, lineageOf } from "./focus.js";

/** Text stays one quoted line, whatever it holds: IPython splits a cell at more kinds of break than JSON does. */
function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  const escaped = (character) => `\\U${character.codePointAt(0).toString(16).padStart(8, "0")}`;
  return JSON.stringify(value).replace(/[\p{C}\p{Zl}\p{Zp}]/gu, escaped);
}

/** A node's name, which Python sends as a BigInt's text if it is a large number. */
export const nodeName = (key) => String(key).replace(/^(-?\d{16,20})n$/, "$1");
const nodeLiteral = (key) => (nodeName(key) === String(key) ? literal(key) : nodeName(key));

/** The questions that can be asked of a selection: for the kernel, and as a call that is left open. */
export function questions(store) {
  const focus = focusOf(store);
  const { pool, block, request } = focus;
  const question = (name, label, about) => {
    const given = Object.entries(about).map(
      ([key, value]) => ("offset" in about ? `${key}=` : "") + literal(value),
    );
    return { name, label, about, call: `trace.${name}(${given.join(", ")}` };
  };
  const lineage = lineageOf(store, focus);
  return [
    lineage && question("why", "Where is this KV from?", lineage),
    block !== undefined && question("holders", "Who holds it?", { pool, block }),
    request !== undefined && question("why_miss", "Why not a longer hit?", { request }),
  ].filter(Boolean);
}

export function asPython(store) {
  const { selection, cursor, status } = store;
  const fields = Object.entries(selection).map(
    ([name, value]) => `${literal(name)}: ${name === "node" ? nodeLiteral(value) : literal(value)}`,
  );
  const possible = questions(store);
  const question = possible.find(({ name }) => name === store.asked) ?? possible[0];
  let ask = question ? `${question.call}, at=${cursor})` : `trace[${cursor}]`;
  if (selection.finding !== undefined && !store.asked) ask = `trace.findings[${selection.finding}]`;
  else if (selection.node !== undefined && !store.asked)
    ask = `[(i, e) for i, e in trace.events("store", "evict") if e.node == ${nodeLiteral(selection.node)}]`;
  return [
    "import kvscope\n",
    !status.origin && "# `trace` is the trace that this view shows, such as kvscope.load(path).",
    status.origin && status.origin !== "trace" && `trace = ${status.origin}`,
    "view = kvscope.debug(trace)",
    cursor >= 0 && `view.cursor = ${cursor}`,
    fields.length > 0 && `view.selection = {${fields.join(", ")}}`,
    cursor >= 0 && `print(${ask})`,
    "view",
  ]
    .filter(Boolean)
    .join("\n");
}
