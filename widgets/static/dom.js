// Building elements. Children that are strings become text nodes, so nothing from a trace is ever markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "tip") element.dataset.tip = value;
    else element.setAttribute(name, name === "class" ? classes(value) : value);
  }
  element.append(...present(children));
  return element;
}

const classes = (value) => [value].flat().filter(Boolean).join(" ");
const present = (children) => children.flat(3).filter((child) => child !== false && child != null);

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const put = (element, ...children) => element.replaceChildren(...present(children));

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const grouped = new Intl.NumberFormat("en-US");
export const number = (value) => grouped.format(value);

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");

/** Long names tend to share a beginning, so the end is kept too. */
export const shortened = (name, most = 11) =>
  name.length > most ? `${name.slice(0, (most - 1) >> 1)}…${name.slice(-(most >> 1))}` : name;

export const empty = (text) => h("p", { class: "kv-empty" }, text);

/** A button with no words of its own is named by its tip. */
export function button(label, tip, onclick, name) {
  const element = h("button", { type: "button", tip, "data-do": name, onclick }, label);
  if (element.textContent.length < 2) element.ariaLabel = tip;
  return element;
}

/** How much the view is enlarged. Pointers and rectangles are in the page's pixels, and all else in the view's. */
export const zoomOf = (element) => element.currentCSSZoom ?? 1;

export function pointIn(element, { clientX, clientY }) {
  const { left, top } = element.getBoundingClientRect();
  return [(clientX - left) / zoomOf(element), (clientY - top) / zoomOf(element)];
}

const same = (a, b) => a?.length === b.length && b.every((value, i) => Object.is(value, a[i]));

/** A function that runs `draw` only when its arguments are not those of last time. */
export function memo(draw) {
  let last;
  return (...given) => {
    if (same(last, given)) return;
    last = given;
    draw(...given);
  };
}

export const icon = (path) =>
  svg("svg", { class: "kv-icon", viewBox: "0 0 12 12", "aria-hidden": "true" }, svg("path", { d: path }));

/** One of several, as a row of buttons. */
export const choice = (options, chosen, choose) =>
  h(
    "span",
    { class: "kv-choice" },
    options.map(([value, label]) =>
      h(
        "button",
        { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) },
        label,
      ),
    ),
  );

/** Let a box grow as the cursor moves but not shrink, so that what is under it stays still. */
export function hold(box, width, height) {
  const most = box.held?.width === width ? box.held.most : 0;
  box.held = { width, most: Math.max(most, height) };
  if (box.held.most !== most) box.style.minHeight = `min(${box.held.most}px, var(--kv-most))`;
}

/** Give a box these children, leaving alone those that it has: the browser lays out only the new ones. */
export function keep(box, children) {
  const wanted = new Set(present(children));
  for (const child of [...box.children]) if (!wanted.has(child)) child.remove();
  let next = box.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else box.insertBefore(child, next);
  }
}

/** Elements by key. `each(key, looks, build)` builds one only if its looks differ from those of the last round. */
export function cache() {
  let made = new Map();
  return () => {
    const old = made;
    made = new Map();
    return (key, looks, build) => {
      made.set(key, same(old.get(key)?.looks, looks) ? old.get(key) : { looks, element: build() });
      return made.get(key).element;
    };
  };
}

export function firstAtLeast(sorted, value, less = (a, b) => a < b) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (less(sorted[middle], value)) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Scroll a box, and not the page, just enough to show a child. */
export function reveal(box, child) {
  if (!child) return;
  const outer = box.getBoundingClientRect();
  const inner = child.getBoundingClientRect();
  const hidden = Math.min(0, inner.top - outer.top) || Math.max(0, inner.bottom - outer.bottom);
  box.scrollTop += hidden / zoomOf(box);
}

/** Call `move` with each sideways drag, in pixels. A drag is not also a click. */
export function draggable(element, move) {
  let dragged = false;
  element.addEventListener("pointerdown", (down) => {
    let last = down.clientX;
    dragged = false;
    const done = new AbortController();
    const track = (event) => {
      dragged ||= Math.abs(event.clientX - down.clientX) > 3;
      if (dragged) move((event.clientX - last) / zoomOf(element));
      last = event.clientX;
    };
    window.addEventListener("pointermove", track, { signal: done.signal });
    window.addEventListener("pointerup", () => done.abort(), { signal: done.signal });
  });
  element.addEventListener("click", (event) => dragged && event.stopPropagation(), true);
}
