// The field for the next message, with its send and stop buttons.

import { Attachments } from "./attachments.js";
import { byId } from "./dom.js";
import { tabValue } from "./store.js";

const touch = matchMedia("(hover: none)");

export function showComposer(chat, connection) {
  const [form, field, send, stop] = ["composer", "message", "send", "stop"].map(byId);
  const attachments = new Attachments(connection, update);
  const isReady = () => chat.canAsk && !attachments.pending && (field.value.trim() || attachments.urls.length);

  function update() {
    const hadFocus = [send, stop].includes(document.activeElement);
    stop.hidden = !chat.isBusy();
    send.hidden = chat.isBusy();
    send.disabled = !isReady();
    byId("attach").hidden = !connection.model?.vision;
    if (hadFocus && document.activeElement !== (chat.isBusy() ? stop : send)) focusComposer();
  }

  function edited() {
    tabValue("draft", field.value);
    field.style.height = "auto";
    if (field.value) field.style.height = `${field.scrollHeight}px`;
    update();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!isReady()) return;
    chat.ask(field.value, { pictures: attachments.urls });
    attachments.set([]);
    field.value = "";
    edited();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || field.value) return;
    event.preventDefault();
    document.querySelector(".exchange:last-child .editor[hidden] + .question .edit")?.click();
  });
  for (const button of byId("suggestions").children) {
    button.addEventListener("click", () => {
      chat.ask(button.textContent);
      focusComposer();
    });
  }
  submitOnEnter(field);
  field.addEventListener("input", edited);
  stop.addEventListener("click", () => chat.stop());
  chat.addEventListener("change", update);
  field.value = tabValue("draft") ?? "";
  edited();
}

export function focusComposer() {
  // Focus would bring up a phone's keyboard over what there is to read.
  if (!touch.matches) byId("message").focus();
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter, and an input method uses Enter to confirm a word.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch.matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
