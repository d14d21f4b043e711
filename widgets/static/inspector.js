// What is selected, and the questions that the kernel can answer about it.
import { h, put, button, plural, visible } from "./dom.js";
import { describeBlock, focusOf } from "./focus.js";

function describeRequest(name, request) {
  if (!request) return `${name} is not running at this point.`;
  const hits = request.hits?.map(([pool, tokens]) => `${tokens} from the ${pool}`).join(" and ");
  const reused = request.hits ? `, reused ${hits || "none"}` : "";
  const identity = request.identity ? `, identity ${request.identity}` : "";
  return `${name}: ${plural(request.length, "token")}${reused}${identity}.`;
}

export function inspector(store) {
  const subject = h("div", { class: "kv-subject" });
  const answer = h("div", { class: "kv-answer" });
  const watches = h("div", { class: "kv-watches" });
  const element = h("div", { class: "kv-inspector" }, subject, answer, watches);
  let [asked, subjectKey, watchesKey] = [];

  async function ask(question) {
    const { lines = [] } = await store.link.ask({ ...question, at: store.cursor });
    const line = ([text, index]) =>
      index === null ? h("p", null, text) : button(text, `Go to event ${index}`, () => store.moveTo(index));
    put(answer, lines.map(line));
  }

  function drawSubject() {
    const { pool, block, offset, row, request, owner } = focusOf(store);
    const facts = store.table("requests").get(request);
    const key = JSON.stringify([
      pool,
      block,
      offset,
      row,
      request,
      owner,
      facts && describeRequest(request, facts),
      facts?.reply,
      Boolean(store.link),
    ]);
    if (key === subjectKey) return;
    subjectKey = key;
    if (block === undefined && request === undefined) {
      put(
        subject,
        h(
          "span",
          { class: "kv-muted" },
          "Click a request, a block or a token to follow it through all four panes.",
        ),
      );
      return;
    }
    const chip = (piece, i) =>
      h(
        "span",
        {
          class: ["kv-chip", i === offset && "kv-token"],
          title: `position ${row.start + i}`,
          onclick: () => store.select({ pool, block, offset: i }),
        },
        visible(piece).trim() || "␣",
      );
    const watch = block === undefined ? { request } : { pool, block };
    const questions = store.link && [
      owner &&
        button(
          "Where is this KV from?",
          `trace.why("${owner.request}", ${owner.position})`,
          () => ask({ do: "why", ...owner }),
          "why",
        ),
      block !== undefined &&
        button(
          "Who holds it?",
          `trace.holders("${pool}", ${block})`,
          () => ask({ do: "holders", pool, block }),
          "holders",
        ),
      request !== undefined &&
        button(
          "Why not a longer hit?",
          `trace.why_miss("${request}")`,
          () => ask({ do: "why_miss", request }),
          "why-miss",
        ),
      button(
        block === undefined ? "Watch request" : "Watch block",
        "Add a breakpoint on it",
        () => store.link.ask({ do: "watch", on: watch }),
        "watch",
      ),
    ];
    put(
      subject,
      request !== undefined &&
        h(
          "p",
          null,
          describeRequest(request, facts),
          facts && [
            " ",
            h("q", null, visible(facts.prompt).trim()),
            facts.reply && [" → ", h("q", null, visible(facts.reply).trim())],
          ],
        ),
      block !== undefined && h("p", null, `${describeBlock(pool, block, row)}. `, row?.pieces.map(chip)),
      h(
        "p",
        { class: "kv-questions" },
        questions ?? h("span", { class: "kv-muted" }, "Lineage and breakpoints need a running kernel."),
      ),
    );
  }

  function drawWatches() {
    const points = store.link ? store.status.breakpoints : [];
    if (`${points}` === watchesKey) return;
    watchesKey = `${points}`;
    const resume = (direction) => () => store.link.ask({ do: direction });
    put(
      watches,
      points.length > 0 && [
        button("◀ Reverse", "Back to the previous breakpoint (R)", resume("reverse"), "reverse"),
        button("Continue ▶", "On to the next breakpoint (C)", resume("forward"), "forward"),
        h("span", { class: "kv-muted" }, "Breakpoints:"),
        points.map((text, number) =>
          button(`${text} ✕`, "Remove it", () => store.link.ask({ do: "unwatch", number }), "unwatch"),
        ),
      ],
    );
  }

  function draw() {
    if (asked !== JSON.stringify(store.selection)) put(answer);
    asked = JSON.stringify(store.selection);
    drawSubject();
    drawWatches();
  }
  return { element, draw };
}
