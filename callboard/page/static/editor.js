// Asking a question again, as it was or in other words.

import { focusComposer, submitOnEnter } from "./composer.js";
import { el, plural, setText } from "./dom.js";
import { notify } from "./notices.js";
import { tabValue } from "./store.js";

export function askAgain(chat, exchange, question) {
  const conversation = chat.current;
  const later = conversation.countLater(exchange);
  if (later) {
    notify(`The earlier version keeps its ${plural(later, "later question")}.`, () => {
      chat.stop(conversation);
      chat.show(exchange, conversation);
    });
  }
  chat.ask(question, { replaced: exchange });
  focusComposer();
}

/** An open editor keeps its text through a reload, or a visit to another conversation. */
export function editorView(chat, conversation, exchange, onCancel) {
  const draft = (text) => tabValue(`edit.${conversation.id}.${exchange.id}`, text);
  const field = el("textarea", {
    "aria-label": "Edited message",
    rows: 3,
    dir: "auto",
    input: () => draft(field.value),
  });
  const warning = el("span");
  const send = el("button", { class: "primary" }, "Send edit");

  function show(text) {
    element.hidden = text === null;
    field.value = text ?? "";
    draft(text);
  }
  function cancel() {
    const text = field.value;
    if (text !== exchange.question) notify("The edit was discarded.", () => open(text));
    show(null);
    onCancel();
  }
  function submit(event) {
    event.preventDefault();
    if (!(field.value.trim() || exchange.pictures.length) || !chat.canAsk) return;
    askAgain(chat, exchange, field.value);
    show(null);
  }
  function keydown(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    // An input method uses Escape to drop a word.
    if (!event.isComposing) cancel();
  }
  function update() {
    if (element.hidden) return;
    const later = conversation.countLater(exchange);
    setText(warning, later ? `This starts a new version, without the ${plural(later, "later question")}.` : "");
    send.disabled = !chat.canAsk;
  }
  function open(text) {
    show(text);
    update();
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }

  const footer = el("footer", {}, [warning, el("button", { type: "button", click: cancel }, "Cancel"), send]);
  const element = el("form", { class: "editor", submit, keydown }, [field, footer]);
  submitOnEnter(field);
  show(draft());
  return { element, update, open: () => open(exchange.question) };
}
