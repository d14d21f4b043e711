// Submitting a prompt to the live engine.
import { h } from "./dom.js";

export function promptBar(store) {
  const text = h("input", {
    type: "text",
    name: "prompt",
    placeholder: "Type a prompt for the live engine",
    "aria-label": "Prompt",
  });
  const limit = h("input", { type: "number", min: 1, value: 8, required: "" });
  const error = h("span", { class: "kv-notice", role: "alert" });

  async function submit(event) {
    event.preventDefault();
    const prompt = text.value;
    if (!prompt) return;
    text.value = ""; // at once, so that a double click finds nothing to submit
    const { notice } = await store.link.ask({ do: "submit", prompt, maxTokens: limit.valueAsNumber });
    error.textContent = notice ?? "";
    if (notice) {
      text.value ||= prompt;
      return;
    }
    store.say("Submitted. Step forward to run it.");
    element.closest(".kvscope").focus({ preventScroll: true });
  }

  const element = h(
    "form",
    { class: "kv-prompt", onsubmit: submit },
    text,
    h("label", { class: "kv-muted" }, "max tokens ", limit),
    h("button", { type: "submit" }, "Submit"),
    error,
  );
  const draw = () => {
    element.hidden = !(store.link && store.status.engine);
  };
  return { element, draw };
}
