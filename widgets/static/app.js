// Putting the parts on a page: as a widget, or from a notebook's saved HTML.
import { h, put, button, clamp, empty, icon, memo } from "./dom.js";
import { storeFor } from "./store.js";
import { rankCount, treeOnly } from "./focus.js";
import { connect } from "./link.js";
import { controls } from "./controls.js";
import { listenForKeys } from "./keys.js";
import { findingsBar } from "./findings.js";
import { inspector } from "./inspector.js";
import { promptBar } from "./prompt.js";
import { addTips } from "./tips.js";
import { blocksPane } from "./blocks.js";
import { treePane } from "./tree.js";
import { timelinePane } from "./timeline.js";
import { stridesPane } from "./strides.js";

const PANES = {
  blocks: [
    "Block table",
    blocksPane,
    "Which physical block holds each part of each request, and who holds each block.",
  ],
  tree: ["Reuse tree", treePane, "The prefixes that a new request could reuse, and where each one is kept."],
  timeline: [
    "Timeline",
    timelinePane,
    "What the host and each stream were given to do, and what waits for what.",
  ],
  strides: [
    "Stride layout",
    stridesPane,
    "Where a token's bytes lie in the pool. Each strip magnifies a cell of the one above.",
  ],
};
const DESIGN_WIDTH = 1200; // a wider view is enlarged, so that it reads from the back of a room
const EXPAND = "M1 1h4v1.3H2.3V5H1zM11 11H7V9.7h2.7V7H11zM11 1v4H9.7V2.3H7V1zM1 11V7h1.3v2.7H5V11z";

function framed(store, name, alone) {
  const [title, build, tip] = PANES[name];
  const tools = h("span", { class: "kv-tools" });
  const pane = build(store, tools);
  const failure = h("div", { class: "kv-notice", role: "alert", hidden: "" });
  const toggle = () => {
    element.classList.toggle("kv-wide");
    store.redraw();
  };
  const expand = !alone && button(icon(EXPAND), "Enlarge or shrink this pane", toggle, "expand");
  const element = h(
    "section",
    { class: ["kv-pane", alone && "kv-alone"], "data-pane": name },
    h("header", null, h("h4", { tip }, title), tools, expand),
    failure,
    pane.element,
  );
  let size;
  const measure = () => (size = { width: pane.element.clientWidth, height: pane.element.clientHeight });
  function draw() {
    try {
      const last = pane.draw(size);
      failure.hidden = true;
      return last;
    } catch (error) {
      put(failure, empty(`kvscope could not draw this pane here, so it may be out of date. ${error}`));
      failure.hidden = false;
      return reportError(error);
    }
  }
  return { element, measure, draw, idle: pane.idle };
}

/** Panes with nothing to show shrink to their reason, and the last of an odd number takes their room. */
function fit(panes) {
  const busy = panes.filter((pane) => !pane.idle?.());
  for (const pane of panes) {
    pane.element.classList.toggle("kv-idle", !busy.includes(pane));
    pane.element.classList.toggle("kv-odd", busy.length % 2 === 1 && pane === busy.at(-1));
  }
}

/** Draw the debugger, with all panes or those named; if `bare`, only panes. Returns what takes it down. */
function mount(host, store, { names, bare, withControls = true }) {
  const panes = (names ?? Object.keys(PANES)).map((name) => framed(store, name, names?.length === 1));
  const above = [withControls && controls(store), !bare && findingsBar(store)].filter(Boolean);
  const below = bare ? [] : [inspector(store), promptBar(store)];
  const elements = (parts) => parts.map((part) => part.element);
  const root = h(
    "div",
    { class: "kvscope", tabindex: 0, "aria-label": "kvscope debugger" },
    elements(above),
    h("div", { class: "kv-panes" }, elements(panes)),
    elements(below),
  );
  listenForKeys(root, store);
  addTips(root);
  put(host, root);
  const enlarge = memo((zoom) => root.currentCSSZoom && (root.style.zoom = zoom));

  function draw() {
    // JupyterLab hides the page for a moment as it changes theme, and hidden panes have no size to draw to.
    const { width } = root.getBoundingClientRect();
    if (!width) return store.redraw();
    enlarge(clamp(Math.floor((10 * width) / DESIGN_WIDTH) / 10, 1, 2));
    // A button that a redraw replaces must not take the keyboard away with it.
    const focused = root.contains(document.activeElement);
    root.classList.toggle("kv-ranked", rankCount(store) > 1);
    root.classList.toggle("kv-tree-only", treeOnly(store));
    if (store.loaded) fit(panes);
    // Measuring between changes would lay out the page each time, so a pane returns what must measure last.
    for (const pane of panes) pane.measure();
    root.classList.toggle("kv-waiting", store.wanted !== undefined);
    for (const last of [...above, ...panes, ...below].map((part) => part.draw())) last?.();
    if (focused && !root.contains(document.activeElement)) root.focus({ preventScroll: true });
    root.dataset.cursor = store.loaded ? store.cursor : "";
  }
  // Notebooks detach outputs and bring them back, so listen only while on show.
  const theme = new MutationObserver(() => {
    store.theme = {};
    store.redraw();
  });
  const stop = () => {
    store.listeners.delete(draw);
    theme.disconnect();
  };
  const size = new ResizeObserver(() => {
    if (!root.clientWidth) return stop();
    store.listeners.add(draw);
    store.theme = {};
    for (const holder of [document.documentElement, document.body])
      theme.observe(holder, { attributeFilter: ["data-jp-theme-light", "theme", "class"] });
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

export function mountSaved(host, key, names) {
  const store = storeFor(key);
  const saved = globalThis.kvscopeSaved?.[key];
  if (saved && !store.link && !store.loaded) store.receive(saved);
  host.closest(".jp-OutputArea-child")?.classList.add("kv-saved");
  host.closest(".jp-OutputArea")?.classList.add("kv-outputs");
  mount(host, store, { names });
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
      const names = pane ? [pane] : model.get("panes");
      unmount = mount(el, storeFor(model.get("key")), {
        names,
        bare: Boolean(pane),
        withControls: model.get("controls"),
      });
    };
    el.classList.add("kv-widget");
    model.on("change:controls", remount);
    remount();
    return () => unmount();
  },
};
