// The line to the kernel, through the debugger's widget model.
import { overview } from "./overview.js";

const SHARED = ["cursor", "selection"];
const FED = ["_window", "_tail", "_status"];
const PATIENCE = 4000;

export function connect(store, model) {
  const replies = new Map();
  const dirty = new Set();
  let [pulling, unsent, asked] = [false, {}, 0];
  let [saveTimer, surveyed] = [];

  const read = (names) => Object.fromEntries(names.map((name) => [name, model.get(name)]));

  function pull() {
    if (!pulling) return;
    pulling = false;
    // No cell may end after a source that runs in the background, or after checks that do.
    if (store.status.grew || store.status.checking) saveSoon();
    store.receive(read([...FED, ...dirty]));
    dirty.clear();
  }

  for (const name of [...FED, ...SHARED]) {
    model.on(`change:${name}`, () => {
      if (name in unsent) return; // our own change, or an echo of an older one
      if (SHARED.includes(name)) dirty.add(name);
      pulling = true;
      queueMicrotask(pull); // one message changes several at once
    });
  }

  model.on("msg:custom", (reply, buffers) => {
    if (buffers?.length) store.overview = overview(reply, buffers);
    pull();
    store.after(() => replies.get(reply.id)?.(reply));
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
      const wanted = () => store.link && timer === saveTimer;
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
    for (const [name, value] of Object.entries(unsent)) model.set(name, value);
    unsent = {};
    if (store.link) model.save_changes();
  }

  function disconnect() {
    Object.assign(store, { link: null, overview: undefined });
    for (const resolve of replies.values()) resolve({});
    store.redraw();
  }

  store.link = {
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
      store.say(reply.notice ?? "");
      return reply;
    },
  };

  model.on("comm_live_update", disconnect); // the kernel has restarted or gone
  store.receive(read([...FED, ...SHARED])).then(survey);
  return disconnect;
}
