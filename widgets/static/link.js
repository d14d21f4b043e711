// The line to the kernel, through the debugger's widget model.
import { overview } from "./overview.js";

const PARTS = ["_window", "_tail", "_status", "cursor", "selection"];
const PATIENCE = 4000;
const GREETING = 300;

export function connect(store, model) {
  const replies = new Map();
  let [unsent, asked] = [{}, 0];
  let [fed, gone, moving] = [null, false, false];
  let [saveTimer, surveyed] = [];

  /** What the view shows comes in messages, and never as the model's state, which a notebook may store. */
  function take(changed) {
    const first = !fed;
    if (gone || (first && !PARTS.every((name) => name in changed))) return;
    const { cursor, selection, ...parts } = changed;
    fed = { ...fed, ...parts };
    store.link = link;
    // No cell may end after a source that runs in the background, or after checks that do.
    if (fed._status.grew || fed._status.verdict === "checking") saveSoon();
    // A move that the kernel has yet to hear of is newer than this.
    const received = store.receive({
      ...fed,
      cursor: "cursor" in unsent ? undefined : cursor,
      selection: "selection" in unsent ? undefined : selection,
    });
    if (first) received.then(survey);
  }

  model.on("change:cursor", () => fed && !moving && take({ cursor: model.get("cursor") }));

  model.on("msg:custom", (reply, buffers) => {
    if (reply.changed) return take(reply.changed);
    if (buffers?.length) store.overview = overview(reply, buffers);
    return store.after(() => replies.get(reply.id)?.(reply));
  });

  async function request(message) {
    const id = `${(asked += 1)}:${Math.random()}`;
    model.send({ ...message, id });
    const reply = await new Promise((resolve) => replies.set(id, resolve));
    replies.delete(id);
    return reply;
  }

  /** Once moves pause, have the kernel fill out the window and save it. The next move calls that off. */
  function saveSoon() {
    clearTimeout(saveTimer);
    const timer = (saveTimer = setTimeout(async () => {
      const wanted = () => !gone && timer === saveTimer;
      while (wanted() && !store.whole && (await request({ do: "prepare" })).more);
      if (!wanted()) return;
      model.send({ do: "save" });
      survey();
    }, 500));
  }

  /** Ask for the overview of a trace that has maps and is too long to hold, and again once it has doubled. */
  function survey() {
    const { total } = store.status;
    const mapped = store
      .table("pools")
      .values()
      .some(({ blocks, numbered }) => numbered && blocks > 64);
    if (store.whole || !mapped || (store.overview && total < 2 * surveyed)) return;
    surveyed = total;
    model.send({ do: "overview" });
  }

  function flush() {
    const { cursor, selection } = unsent;
    unsent = {};
    if (gone) return;
    if (cursor !== undefined) {
      moving = true;
      model.set("cursor", cursor);
      model.save_changes();
      moving = false;
    }
    if (selection) model.send({ do: "select", selection });
  }

  function disconnect() {
    gone = true;
    if (store.link === link) Object.assign(store, { link: null, overview: undefined });
    for (const resolve of replies.values()) resolve({});
    store.redraw();
  }

  const link = {
    /** Tell the kernel of a move: at once if `urgent`, but not of each one in a fast scrub. */
    share(values, urgent) {
      if (urgent)
        queueMicrotask(flush); // the model holds back all but the latest while the kernel is busy
      else if (!Object.keys(unsent).length) setTimeout(flush, 100);
      Object.assign(unsent, values);
      saveSoon();
    },

    tell: (message) => model.send(message),

    async ask(message) {
      const slow = setTimeout(
        () => store.say("Waiting for the kernel, which is busy or has stopped."),
        PATIENCE,
      );
      flush();
      const reply = await request(message);
      clearTimeout(slow);
      saveSoon();
      store.say(reply.notice ?? "", reply.failed);
      return reply;
    },
  };

  // The model reports a restart that was asked for. Only JupyterLab's kernel reports a shutdown or a crash.
  model.on("comm_live_update", disconnect);
  const kernel = model.widget_manager?.kernel;
  kernel?.disposed?.connect(disconnect);
  kernel?.statusChanged?.connect((_, status) => /dead|restarting/.test(status) && disconnect());
  // The kernel sends everything as it opens the line. A page that was loaded later has to ask.
  setTimeout(() => fed || gone || model.send({ do: "hello" }), GREETING);
  return disconnect;
}
