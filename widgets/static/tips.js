// One tooltip for a whole view. It shows the `data-tip` of whatever is under the pointer, as text.
import { h, clamp, pointIn } from "./dom.js";

const DELAY = 300;

export function addTips(root) {
  const tip = h("div", { class: "kv-tip", role: "tooltip", hidden: "" });
  let timer;
  root.append(tip);

  function hide() {
    clearTimeout(timer);
    tip.hidden = true;
  }
  function show(text, [x, y]) {
    tip.textContent = text;
    tip.hidden = false;
    const above = y + 18 + tip.offsetHeight > root.clientHeight;
    tip.style.left = `${clamp(x + 10, 4, root.clientWidth - tip.offsetWidth - 4)}px`;
    tip.style.top = `${root.scrollTop + (above ? y - 10 - tip.offsetHeight : y + 18)}px`;
  }
  root.addEventListener("mousemove", (event) => {
    const text = event.target.closest("[data-tip]")?.dataset.tip;
    clearTimeout(timer);
    if (!text || event.buttons) hide();
    else if (tip.hidden) timer = setTimeout(show, DELAY, text, pointIn(root, event));
    else show(text, pointIn(root, event));
  });
  for (const name of ["mouseleave", "pointerdown", "keydown", "wheel"])
    root.addEventListener(name, hide, { capture: true, passive: true });
}
