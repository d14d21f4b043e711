// The stride pane: the selected pool's layout or, for a layout-mismatch, the two that disagree.
import { h, put, choice, clamp, empty, memo } from "./dom.js";
import { axesOf, indexOf, offsetOf, totalOf } from "./axes.js";
import { focusOf } from "./focus.js";
import { pairView } from "./pair.js";
import { byteInput, facts, indexText, pitchFor, strips } from "./strips.js";

const drawable = (pools) => pools.values().some(({ layout }) => layout?.axes?.length);

export function stridesPane(store, tools) {
  let [pool, index, followed, layout, toolsKey] = [undefined, {}];
  const probe = (probed) => {
    index = probed;
    draw();
  };
  const view = strips(probe, ({ block, token }) => {
    if (block !== undefined) store.select({ pool, block, offset: token });
  });
  const byte = byteInput((offset) => probe(indexOf(layout, Math.min(offset, totalOf(layout) - 1))));
  const title = h("p", { class: "kv-facts" });
  const probed = h("code", { class: "kv-index" });
  const readout = h("p", { class: "kv-readout" }, probed, "⇄ byte", byte.input);
  const element = h("div", { class: "kv-strides" });
  const pair = pairView();

  function show(...children) {
    if (element.children.length !== children.length || element.firstChild !== children[0])
      put(element, children);
  }

  function drawTools(names) {
    const key = JSON.stringify([pool, names]);
    if (key === toolsKey) return;
    toolsKey = key;
    const choose = (name) => {
      pool = name;
      draw();
    };
    put(
      tools,
      choice(
        names.map((name) => [name, name]),
        pool,
        choose,
      ),
    );
  }

  const compared = () => store.status.findings[store.selection.finding]?.layouts;

  function draw() {
    const comparison = compared();
    element.parentNode.classList.toggle("kv-paired", Boolean(comparison));
    if (comparison) {
      drawTools([]);
      show(pair.element);
      return pair.draw(comparison);
    }
    const pools = store.table("pools");
    const focus = focusOf(store);
    const place = `${focus.pool}/${focus.block}/${focus.offset}`;
    if (place !== followed && focus.block !== undefined) {
      pool = focus.pool;
      index = { ...index, block: focus.block, token: focus.offset ?? 0 };
    }
    followed = place;
    if (!pools.has(pool)) pool = pools.keys().next().value;
    drawTools([...pools.keys()]);
    layout = pools.get(pool)?.layout;
    if (!pools.size) return show(empty("No pool has been declared at this point."));
    if (!layout?.axes?.length) {
      if (!drawable(pools)) drawTools([]);
      const named = `The log names this layout ${layout?.name ?? layout}, and gives no strides.`;
      return show(
        empty(
          layout
            ? named
            : `The log gives no layout for ${drawable(pools) ? "this" : "any"} pool, so there are no bytes to show.`,
        ),
      );
    }
    show(title, view.element, readout);

    const within = ({ name, whole }) => [name, clamp(index[name] ?? 0, 0, whole - 1)];
    index = Object.fromEntries(axesOf(layout, index.kv).map(within));
    const fixed = focus.pool === pool &&
      focus.block !== undefined && {
        block: focus.block,
        ...(focus.offset !== undefined && { token: focus.offset }),
      };
    put(title, facts(layout));
    put(probed, indexText(layout, index));
    byte.show(offsetOf(layout, index));
    const height = element.clientHeight - title.offsetHeight - readout.offsetHeight - 8;
    return view.draw(layout, index, fixed, pitchFor(layout, height));
  }
  // At the very start no pool is declared yet, and the pane must not come and go.
  const declared = () => !store.table("pools").size && store.ops.has("pool");
  const idle = () => !(drawable(store.table("pools")) || store.status.engine || compared() || declared());
  const redraw = memo(draw);
  function drawIfChanged({ width, height }) {
    const focus = focusOf(store);
    const pools = JSON.stringify([...store.table("pools").keys()]);
    redraw(width, height, focus.pool, focus.block, focus.offset, compared(), pools, store.status.era);
  }
  return { element, draw: drawIfChanged, idle };
}
