// A pool whose blocks the log does not number: how much of the tree it holds, over the events at hand.
import { h, svg, put, memo, number, plural, pointIn } from "./dom.js";

const [POINTS, HEIGHT] = [200, 40];

export function residency(store, pool) {
  const totals = h("span", { class: "kv-totals" });
  const area = svg("path", { class: "kv-area" });
  const now = svg("path", { class: "kv-cursor" });
  const under = (event) =>
    Math.min(
      store.frames.length - 1,
      Math.floor((pointIn(chart, event)[0] / chart.clientWidth) * store.frames.length),
    );
  const chart = svg(
    "svg",
    {
      class: "kv-residency",
      viewBox: `0 0 ${POINTS} ${HEIGHT}`,
      preserveAspectRatio: "none",
      onclick: (event) => store.moveTo(store.first + under(event)),
      onmousemove: (event) => {
        chart.dataset.tip = `${plural(counts[under(event)], "block")} at event ${number(store.first + under(event))}`;
      },
    },
    area,
    now,
  );
  const axis = h("div", { class: "kv-axis" });
  const element = h(
    "div",
    { class: "kv-pool", "data-pool": pool },
    h("h5", { tip: `${store.table("pools").get(pool).tier} tier` }, pool, totals),
    chart,
    axis,
  );
  let counts = [];

  const plot = memo((frames, length) => {
    let stored = store.base.find(([table, key]) => table === "resident" && key === pool)?.[2].count ?? 0;
    counts = frames.map(({ patches }) => {
      stored = patches?.find(([table, key]) => table === "resident" && key === pool)?.[2].count ?? stored;
      return stored;
    });
    const most = counts.reduce((a, b) => Math.max(a, b), 0);
    const top = Math.max(most, store.table("pools").get(pool).blocks, 1);
    const level = (x) => HEIGHT - (counts[Math.floor(((x + 0.5) * length) / POINTS)] / top) * (HEIGHT - 2);
    const steps = Array.from({ length: POINTS }, (_, x) => `V${level(x)}h1`);
    area.setAttribute("d", `M0 ${HEIGHT}${steps.join("")}V${HEIGHT}`);
    const labels = [`event ${number(store.first)}`, `at most ${plural(most, "block")}`, number(store.last)];
    put(
      axis,
      labels.map((text) => h("span", null, text)),
    );
  });

  function draw() {
    plot(store.frames, store.frames.length);
    const { blocks } = store.table("pools").get(pool);
    const count = store.table("resident").get(pool)?.count ?? 0;
    put(
      totals,
      h("span", { "data-status": "cached" }, `◆ ${plural(count, "block")} cached`),
      h("i", null, ` ${blocks ? `of ${number(blocks)}` : "(capacity not known)"}`),
    );
    now.setAttribute("d", `M${((store.applied - 0.5) / store.frames.length) * POINTS} 0V${HEIGHT}`);
  }
  return { element, draw };
}
