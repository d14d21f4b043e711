// The keyboard: which keys a view takes, and which it leaves to the notebook.
import { commands } from "./controls.js";

const KEYS = {
  Home: "start",
  "Shift+ArrowLeft": "step-back",
  ArrowLeft: "event-back",
  " ": "play",
  ArrowRight: "event-forward",
  "Shift+ArrowRight": "step-forward",
  End: "end",
  r: "reverse",
  c: "forward",
  n: "next-finding",
  p: "previous-finding",
  Escape: "clear",
};
const TOOLS = {
  "/": ".kv-search input",
  "?": "[data-do=help]",
  y: "[data-do=copy]",
  f: "[data-do=screen]",
  Escape: ".kv-sheet:not([hidden]) [data-do=close]",
};

const forNotebook = (event) => event.ctrlKey || event.metaKey || event.altKey;

/** Shift+Enter means "go on" in a notebook. Here it would run the view's cell again, and lose the view. */
function goOn(view) {
  const cell = view.closest(".jp-Cell");
  const cells = [...(cell?.parentElement.querySelectorAll(".jp-Cell") ?? [])];
  if (!document.fullscreenElement) cells[cells.indexOf(cell) + 1]?.focus();
}

/** Sees each key before JupyterLab does. */
function intercept(event) {
  const view = event.target.closest?.(".kvscope");
  if (!view) return;
  // JupyterLab must not take plain keys typed here for its own, or "d d" would delete the cell. Saving must
  // still work, so the attribute that stops it is set key by key.
  view.toggleAttribute("data-lm-suppress-shortcuts", !forNotebook(event));
  const form = event.target.closest(".kv-prompt");
  if (event.key !== "Enter" || event.isComposing || !(form || event.shiftKey)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  if (form?.elements.prompt.value) form.requestSubmit();
  else if (event.shiftKey) goOn(view);
}

// Each output brings its own copy of this code, and a listener that is added twice is called once.
window.addEventListener("keydown", (globalThis.kvscopeIntercept ??= intercept), true);

export function listenForKeys(root, store) {
  const run = commands(store);
  root.addEventListener("keydown", (event) => {
    if (forNotebook(event)) return;
    event.stopPropagation();
    const typing = event.target.matches("input:not([type=range]), select");
    // The help shows letters as capitals, so Shift and Caps Lock must not matter to them.
    const key =
      event.key.length === 1 ? event.key.toLowerCase() : (event.shiftKey ? "Shift+" : "") + event.key;
    const tool = key in TOOLS && root.querySelector(TOOLS[key]);
    if (typing || !(KEYS[key] || tool) || (key === " " && event.target.matches("button, summary"))) return;
    event.preventDefault();
    if (tool) tool[tool.matches("input") ? "select" : "click"]();
    else run[KEYS[key]]();
  });
  // Space presses a button that was reached with Tab. One that was clicked hands the keyboard back.
  root.addEventListener("click", (event) => {
    if (event.detail && event.target.closest("button, summary")) root.focus({ preventScroll: true });
  });
}
