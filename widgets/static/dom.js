// Building elements. Children that are strings become text nodes, so nothing from a trace is ever markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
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

export const empty = (text) => h("p", { class: "kv-empty" }, text);

export const button = (label, title, onclick, name) =>
  h("button", { type: "button", title, "data-do": name, onclick }, label);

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

/** Scroll a box, and not the page, just enough to show a child. */
export function reveal(box, child) {
  if (!child) return;
  const outer = box.getBoundingClientRect();
  const inner = child.getBoundingClientRect();
  box.scrollTop += Math.min(0, inner.top - outer.top) || Math.max(0, inner.bottom - outer.bottom);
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
      if (dragged) move(event.clientX - last);
      last = event.clientX;
    };
    window.addEventListener("pointermove", track, { signal: done.signal });
    window.addEventListener("pointerup", () => done.abort(), { signal: done.signal });
  });
  element.addEventListener("click", (event) => dragged && event.stopPropagation(), true);
}
