// Putting the parts on a page: as a widget, or from a notebook's saved HTML.
import { h, put, icon } from "./dom.js";
import { storeFor } from "./store.js";
import { rankCount } from "./focus.js";
import { connect } from "./link.js";
import { controls, listenForKeys } from "./controls.js";
import { findingsBar } from "./findings.js";
import { inspector } from "./inspector.js";
import { promptBar } from "./prompt.js";
import { blocksPane } from "./blocks.js";
import { treePane } from "./tree.js";
import { timelinePane } from "./timeline.js";
import { stridesPane } from "./strides.js";

const PANES = {
  blocks: ["Block table", blocksPane],
  tree: ["Reuse tree", treePane],
  timeline: ["Timeline", timelinePane],
  strides: ["Stride layout", stridesPane],
};
const EXPAND = "M1 1h4v1.3H2.3V5H1zM11 11H7V9.7h2.7V7H11zM11 1v4H9.7V2.3H7V1zM1 11V7h1.3v2.7H5V11z";

function framed(store, name, alone) {
  const [title, build] = PANES[name];
  const tools = h("span", { class: "kv-tools" });
  const { element: body, draw } = build(store, tools);
  const toggle = () => {
    element.classList.toggle("kv-wide");
    store.redraw();
  };
  const expand =
    !alone &&
    h(
      "button",
      { type: "button", title: "Enlarge or shrink this pane", "data-do": "expand", onclick: toggle },
      icon(EXPAND),
    );
  const element = h(
    "section",
    { class: ["kv-pane", alone && "kv-alone"], "data-pane": name },
    h("header", null, h("h4", null, title), tools, expand),
    body,
  );
  return { element, draw };
}

/** Draw one pane, or with no `pane` the whole debugger. Returns a function that takes it down. */
function mount(host, store, pane, withControls = true) {
  const panes = (pane ? [pane] : Object.keys(PANES)).map((name) => framed(store, name, Boolean(pane)));
  const above = [withControls && controls(store), !pane && findingsBar(store)].filter(Boolean);
  const below = pane ? [] : [inspector(store), promptBar(store)];
  const elements = (parts) => parts.map((part) => part.element);
  const root = h(
    "div",
    { class: "kvscope", tabindex: 0, "aria-label": "kvscope debugger" },
    elements(above),
    h("div", { class: "kv-panes" }, elements(panes)),
    elements(below),
  );
  listenForKeys(root, store);
  put(host, root);

  function draw() {
    // JupyterLab hides the page for a moment as it changes theme, and hidden panes have no size to draw to.
    if (!root.clientWidth) return store.redraw();
    // A button that a redraw replaces must not take the keyboard away with it.
    const focused = root.contains(document.activeElement);
    root.classList.toggle("kv-ranked", rankCount(store) > 1);
    for (const part of [...above, ...panes, ...below]) part.draw();
    if (focused && !root.contains(document.activeElement)) root.focus({ preventScroll: true });
    root.dataset.cursor = store.loaded ? store.cursor : "";
  }
  // Notebooks detach outputs and bring them back, so listen only while on show.
  const theme = new MutationObserver(() => store.redraw());
  const stop = () => {
    store.listeners.delete(draw);
    theme.disconnect();
  };
  const size = new ResizeObserver(() => {
    if (!root.clientWidth) return stop();
    store.listeners.add(draw);
    theme.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
    return store.redraw();
  });
  size.observe(root);
  return () => {
    size.disconnect();
    stop();
  };
}

export function addStyle(css) {
  const added = (globalThis.kvscopeStyles ??= new Set());
  if (!added.has(css)) document.head.append(h("style", null, css));
  added.add(css);
}

export function mountSaved(host, key) {
  const store = storeFor(key);
  const saved = globalThis.kvscopeSaved?.[key];
  if (saved && !store.link && !store.loaded) store.receive(saved);
  host.closest(".jp-OutputArea-child")?.classList.add("kv-saved");
  mount(host, store);
}

export const widget = {
  initialize({ model }) {
    return model.get("pane") === undefined ? connect(storeFor(model.get("key")), model) : undefined;
  },
  render({ model, el }) {
    const pane = model.get("pane");
    if (pane === "") return undefined; // only the link of an HTML output
    let unmount;
    const remount = () => {
      unmount?.();
      unmount = mount(el, storeFor(model.get("key")), pane, model.get("controls"));
    };
    el.classList.add("kv-widget");
    model.on("change:controls", remount);
    remount();
    return () => unmount();
  },
};
