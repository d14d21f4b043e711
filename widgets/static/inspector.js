// What is selected, and the questions that the kernel can answer about it.
import { h, put, button, memo, number, plural, visible } from "./dom.js";
import { describeBlock, focusOf } from "./focus.js";
import { nodeName, questions } from "./python.js";

function describeRequest(name, request) {
  if (!request) return `${name} is not running at this point.`;
  const hits = request.hits?.map(([pool, tokens]) => `${tokens} from the ${pool}`).join(" and ");
  const reused = request.hits ? `, reused ${hits || "none"}` : "";
  const identity = request.identity ? `, identity ${request.identity}` : "";
  return `${name}: ${plural(request.length, "token")}${reused}${identity}.`;
}

function describeNode(id, node) {
  if (!node) return `Node ${nodeName(id)} is not in the tree at this point.`;
  const copies = node.copies.map(([pool, block]) => (block === null ? pool : `${pool} block ${block}`));
  const identity = node.identity ? `, identity ${node.identity}` : "";
  return `Node ${nodeName(id)}: ${plural(node.length, "token")}${identity}, in ${copies.join(" and ")}.`;
}

export function inspector(store) {
  const subject = h("div", { class: "kv-subject" });
  const answer = h("div", { class: "kv-answer" });
  const watches = h("div", { class: "kv-watches" });
  const element = h("div", { class: "kv-inspector" }, subject, answer, watches);

  const line = ([text, index]) =>
    index === null ? h("p", null, text) : button(text, `Go to event ${index}`, () => store.moveTo(index));

  async function ask(message) {
    const { selection } = store;
    store.asked = message.do;
    put(answer, line(["Asking the kernel…", null]));
    const { lines = [] } = await store.link.ask({ ...message, at: store.cursor });
    if (JSON.stringify(selection) === JSON.stringify(store.selection)) put(answer, lines.map(line));
  }

  function history(node) {
    const lines = store.frames.flatMap((frame, i) =>
      frame.node === node ? [[`event ${number(store.first + i)}: ${frame.say}`, store.first + i]] : [],
    );
    const range = store.whole ? "" : ` between ${number(store.first)} and ${number(store.last)}`;
    put(answer, [[`${plural(lines.length, "event")} of this node${range}`, null], ...lines].map(line));
  }

  function drawSubject(focus) {
    const { pool, block, offset, row, request, node } = focus;
    const [facts, stored] = [store.table("requests").get(request), store.table("nodes").get(node)];
    const chosen = [block, request, node].some((part) => part !== undefined);
    element.classList.toggle("kv-chosen", chosen);
    if (!chosen)
      return put(subject, h("i", null, "Click anything in a pane to follow it through the others."));
    const quote = (text) => h("q", null, visible(text).trim());
    const chip = (piece, i) =>
      h(
        "span",
        {
          class: ["kv-chip", i === offset && "kv-token"],
          tip: `position ${row.start + i}`,
          onclick: () => store.select({ pool, block, offset: i }),
        },
        visible(piece).trim() || "␣",
      );
    const watch = block === undefined ? { request } : { pool, block };
    const askable = block !== undefined || request !== undefined;
    const buttons = [
      ...questions(focus, store.cursor).map(({ label, code, message }) =>
        button(label, code.replace(/, at=\d+\)$/, ")"), () => ask(message), message.do.replace("_", "-")),
      ),
      button(
        block === undefined ? "Watch request" : "Watch block",
        "Add a breakpoint on it",
        () => store.link.ask({ do: "watch", on: watch }),
        "watch",
      ),
    ];
    return put(
      subject,
      request !== undefined &&
        h(
          "p",
          null,
          describeRequest(request, facts),
          facts && [" ", quote(facts.prompt), facts.reply && [" → ", quote(facts.reply)]],
        ),
      node !== undefined &&
        h(
          "p",
          null,
          describeNode(node, stored),
          stored?.length > 0 && !row && [" ", quote(stored.pieces.join(""))],
        ),
      block !== undefined && h("p", null, `${describeBlock(store, pool, block)}. `, row?.pieces.map(chip)),
      h(
        "p",
        { class: "kv-questions" },
        node !== undefined &&
          button("When did it come and go?", "Its stores and evictions", () => history(node), "history"),
        askable && (store.link ? buttons : h("i", null, "Lineage and breakpoints need a running kernel.")),
      ),
    );
  }

  const drawWatches = memo((...points) => {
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
  });

  const forget = memo(() => put(answer));
  const describe = memo(() => drawSubject(focusOf(store)));

  function draw() {
    const focus = focusOf(store);
    forget(JSON.stringify(store.selection));
    const rows = [store.table("requests").get(focus.request), store.table("nodes").get(focus.node)];
    describe(JSON.stringify(focus), ...rows, store.link);
    drawWatches(...(store.link ? store.status.breakpoints : []));
  }
  return { element, draw };
}
