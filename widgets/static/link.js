// The line to the kernel, through the debugger's widget model.

const SHARED = ["cursor", "selection"];
const FED = ["_window", "_tail", "_status"];
const PATIENCE = 4000;

export function connect(store, model) {
  const replies = new Map();
  const dirty = new Set();
  let [pulling, unsent, asked] = [false, {}, 0];
  let saveTimer;

  const read = (names) => Object.fromEntries(names.map((name) => [name, model.get(name)]));

  function pull() {
    if (!pulling) return;
    pulling = false;
    store.receive(read([...FED, ...dirty]));
    if (store.status.grew) saveSoon(); // no cell may end after a source that runs in the background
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

  model.on("msg:custom", (reply) => {
    pull();
    store.after(() => replies.get(reply.id)?.(reply));
  });

  function saveSoon() {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(() => store.link && model.send({ do: "save" }), 500);
  }

  function flush() {
    for (const [name, value] of Object.entries(unsent)) model.set(name, value);
    unsent = {};
    if (store.link) model.save_changes();
  }

  function disconnect() {
    store.link = null;
    for (const resolve of replies.values()) resolve({});
    store.redraw();
  }

  store.link = {
    /** Tell the kernel of a move, but not of each one in a fast scrub. */
    share(values) {
      if (!Object.keys(unsent).length) setTimeout(flush, 40);
      Object.assign(unsent, values);
      saveSoon();
    },

    async ask(message) {
      const id = `${(asked += 1)}:${Math.random()}`;
      const slow = setTimeout(
        () => store.say("Waiting for the kernel, which is busy or has stopped."),
        PATIENCE,
      );
      flush();
      model.send({ ...message, id });
      const reply = await new Promise((resolve) => replies.set(id, resolve));
      replies.delete(id);
      clearTimeout(slow);
      saveSoon();
      store.say(reply.notice ?? "");
      return reply;
    },
  };

  model.on("comm_live_update", disconnect); // the kernel has restarted or gone
  store.receive(read([...FED, ...SHARED]));
  return disconnect;
}
