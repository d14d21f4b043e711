// A writer's and a reader's layout side by side, both probed at the same byte.
import { h, put } from "./dom.js";
import { addTips } from "./tips.js";
import { indexOf, offsetOf } from "./axes.js";
import { byteInput, facts, indexText, strips } from "./strips.js";

const PITCH = 23;

export function pairView() {
  let comparison, byte, fixed, shown;
  const typed = byteInput(probe);
  const sides = [
    ["writer", "The bytes are in ", "holds "],
    ["reader", "They are taken for ", "is taken for "],
  ].map(([role, lead, verb]) => {
    const [title, found] = [h("p", { class: "kv-facts" }), h("p", { class: "kv-readout" })];
    const view = strips(
      (index) => probe(offsetOf(comparison[role], index)),
      ({ block = 0, token = 0 }) => {
        fixed = { block, token };
        redraw();
      },
    );
    const element = h("div", { "data-side": role }, title, view.element, found);
    return { role, lead, verb, title, found, view, element };
  });
  const verdicts = h("ul", { class: "kv-verdicts" });
  const help =
    "Each strip magnifies the outlined cell above. Point to follow a byte; click to light a token's bytes.";
  const element = h(
    "div",
    { class: "kv-pair" },
    h(
      "div",
      { class: "kv-sides" },
      sides.map((side) => side.element),
    ),
    h("p", { class: "kv-readout" }, "byte", typed.input, h("i", null, help)),
    verdicts,
  );

  function probe(offset) {
    byte = offset;
    redraw();
  }

  function redraw() {
    typed.show(byte);
    for (const { role, lead, verb, title, found, view } of sides) {
      const layout = comparison[role];
      const index = indexOf(layout, byte);
      const hit = byte - offsetOf(layout, index) < layout.itemsize;
      put(title, lead, facts(layout, true));
      put(
        found,
        `Byte ${byte} ${verb}`,
        h("code", { class: "kv-index" }, hit ? indexText(layout, index, comparison.reader) : "nothing"),
      );
      view.draw(layout, index, fixed, PITCH);
    }
  }

  /** `given` has the two layouts, Python's verdicts, and the block and token to light first. */
  function draw(given) {
    if (JSON.stringify(given) !== shown) {
      [comparison, shown, fixed] = [given, JSON.stringify(given), given.start];
      byte = offsetOf(given.writer, fixed);
      put(
        verdicts,
        given.verdicts.map((sentence) => h("li", null, sentence)),
      );
    }
    redraw();
  }
  return { element, draw };
}

export function mount(host, comparison) {
  const { element, draw } = pairView();
  put(host, h("div", { class: "kvscope", "data-lm-suppress-shortcuts": "true" }, element));
  addTips(host.firstChild);
  new ResizeObserver(() => draw(comparison)).observe(element);
}
