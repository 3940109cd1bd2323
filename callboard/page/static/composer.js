// The field for the next message, with its send and stop buttons.

import { byId } from "./dom.js";

const touch = matchMedia("(hover: none)");

export function showComposer(chat, connection) {
  const [form, field, send, stop] = ["composer", "message", "send", "stop"].map(byId);

  function update() {
    const hadFocus = [send, stop].includes(document.activeElement);
    stop.hidden = !chat.isBusy();
    send.hidden = chat.isBusy();
    send.disabled = !chat.canAsk || !field.value.trim();
    if (hadFocus && document.activeElement !== (chat.isBusy() ? stop : send)) focusComposer();
  }

  function resize() {
    field.style.height = "auto";
    if (field.value) field.style.height = `${field.scrollHeight}px`;
    update();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!chat.canAsk || !field.value.trim()) return;
    chat.ask(field.value);
    field.value = "";
    resize();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || field.value) return;
    event.preventDefault();
    document.querySelector(".exchange:last-child .question button")?.click();
  });
  for (const button of byId("suggestions").children) {
    button.addEventListener("click", () => {
      field.value ||= button.textContent;
      resize();
      focusComposer();
      form.requestSubmit();
    });
  }
  submitOnEnter(field);
  field.addEventListener("input", resize);
  stop.addEventListener("click", () => chat.stop());
  chat.addEventListener("change", update);
  connection.addEventListener("state", update);
  update();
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
