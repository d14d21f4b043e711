// Search, "copy as Python", full screen and help.
import { h, put, button, icon } from "./dom.js";
import { GLYPHS } from "./map.js";
import { asPython } from "./python.js";
import { searchBox } from "./search.js";

const SCREEN = "M0 1h12v8H7v1h2v1H3v-1h2V9H0zM1.2 2.2v5.6h9.6V2.2z";
const KEYS = [
  [["←", "→"], "One event"],
  [["Shift ←", "Shift →"], "One engine step"],
  [["Home", "End"], "The start, or the end"],
  [["Space"], "Play or pause"],
  [["N", "P"], "The next finding, or the previous one"],
  [["C", "R"], "The next breakpoint, or the previous one"],
  [["/"], "Search"],
  [["Y"], "Copy as Python"],
  [["F"], "Full screen"],
  [["Esc"], "Close this, or clear the selection"],
  [["Ctrl wheel"], "Zoom the timeline or a map of blocks"],
];
const STATUSES = [
  ["free", "Nobody holds the block."],
  ["held", "A request uses it, so it cannot be evicted."],
  ["cached", "Only the cache holds it: it can be reused, or evicted."],
  ["in flight", "A copy to or from it is queued, and not yet seen done."],
];
const MARKS = [
  ["changed", "The last move changed it."],
  ["read", "The last move read it."],
  ["selected", "It is selected, here and in every other pane."],
];

function help() {
  const section = (title, rows) => h("section", null, h("h5", null, title), h("div", null, rows));
  const row = (sign, meaning) => [h("span", null, sign), h("span", null, meaning)];
  const keys = (names) => names.map((name) => h("kbd", null, name));
  const key = (mark) => h("span", { class: "kv-key", "data-mark": mark });
  return [
    section(
      "Keys (click the view first)",
      KEYS.map(([names, meaning]) => row(keys(names), meaning)),
    ),
    section("Blocks", [
      ...STATUSES.map(([name, meaning]) =>
        row(h("span", { "data-status": name }, `${GLYPHS[name]} ${name}`), meaning),
      ),
      ...MARKS.map(([mark, meaning]) => row([key(mark), ` ${mark}`], meaning)),
      row("×2", "It has two references. The cache's counts as one."),
      row("·a3f", "A token of a private trace: a label of it and all before it."),
      row("3→7", "A request's logical block 3 is physical block 7."),
    ]),
  ];
}

export function toolbar(store) {
  const sheet = h("div", { class: "kv-sheet kv-popup", role: "dialog", hidden: "" });
  const root = () => element.closest(".kvscope");

  function open(name, ...content) {
    put(sheet, button("✕", "Close (Esc)", close, "close"), content);
    sheet.dataset.sheet = name;
    sheet.hidden = false;
  }
  function close() {
    sheet.hidden = true;
    root().focus({ preventScroll: true });
  }
  async function copy() {
    const code = asPython(store);
    const [title, text] = [h("h5"), h("pre", null, code)];
    open("python", h("section", null, title, text));
    try {
      await navigator.clipboard.writeText(code);
      put(title, "Copied. Paste it into a cell to come back here.");
    } catch {
      // Only pages from localhost or HTTPS may write to the clipboard.
      put(title, "Press Ctrl+C, and paste it into a cell to come back here.");
      getSelection().selectAllChildren(text);
    }
  }
  const toggleHelp = () => (sheet.hidden || sheet.dataset.sheet !== "help" ? open("help", help()) : close());
  const fill = () => (document.fullscreenElement ? document.exitFullscreen() : root().requestFullscreen());

  const element = h(
    "div",
    { class: "kv-toolbar" },
    searchBox(store),
    button("Copy as Python", "Code that comes back to this cursor and selection (Y)", copy, "copy"),
    document.fullscreenEnabled && button(icon(SCREEN), "Full screen (F)", fill, "screen"),
    button("?", "Keys and symbols (?)", toggleHelp, "help"),
    sheet,
  );
  return element;
}
