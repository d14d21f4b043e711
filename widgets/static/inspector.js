// What is selected, and the questions that the kernel can answer about it.
import { h, put, button, memo, number, plural, visible } from "./dom.js";
import { describeBlock, focusOf, lineageOf } from "./focus.js";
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
  let shown; // the kernel's answer, and the event that it was asked at

  const line = ([text, index]) =>
    index === null ? h("p", null, text) : button(text, `Go to event ${index}`, () => store.moveTo(index));

  /** An answer holds at one event. It stays only while the cursor is there, or follows its lines. */
  async function ask(question, about) {
    const mine = (shown = { at: store.cursor, lines: [] });
    store.asked = question;
    put(answer, line(["Asking the kernel…", null]));
    const { lines = [] } = await store.link.ask({ do: question, about, at: mine.at });
    if (shown !== mine) return;
    mine.lines = lines;
    put(answer, lines.map(line));
    answer.firstChild?.append(h("i", null, ` (as of event ${number(mine.at)})`));
  }

  function clear() {
    shown = undefined;
    put(answer);
  }

  function history(node) {
    shown = undefined;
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
      ...questions(store).map(({ name, label, about, call }) =>
        button(label, `${call})`, () => ask(name, about), name.replace("_", "-")),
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

  const drawWatches = memo((listed) => {
    const points = JSON.parse(listed);
    const resume = (direction) => () => store.link.ask({ do: direction });
    put(
      watches,
      points.length > 0 && [
        button("◀ Reverse", "Back to the previous breakpoint (R)", resume("reverse"), "reverse"),
        button("Continue ▶", "On to the next breakpoint (C)", resume("forward"), "forward"),
        h("span", { class: "kv-muted" }, "Breakpoints:"),
        points.map(([number, text]) =>
          button(`${text} ✕`, "Remove it", () => store.link.ask({ do: "unwatch", number }), "unwatch"),
        ),
      ],
    );
  });

  const forget = memo(clear);
  const describe = memo(() => drawSubject(focusOf(store)));

  function draw() {
    const focus = focusOf(store);
    forget(JSON.stringify(store.selection));
    if (shown && shown.at !== store.cursor && !shown.lines.some(([, index]) => index === store.cursor))
      clear();
    const rows = [store.table("requests").get(focus.request), store.table("nodes").get(focus.node)];
    describe(JSON.stringify([focus, lineageOf(store, focus)]), ...rows, store.link);
    drawWatches(JSON.stringify(store.link ? store.status.breakpoints : []));
  }
  return { element, draw };
}
