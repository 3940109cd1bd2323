// The field for the next message, with its send and stop buttons.

import { byId, setText } from "./dom.js";

const touch = matchMedia("(hover: none)");

export function showComposer(chat, connection) {
  const [form, field, send, stop] = ["composer", "message", "send", "stop"].map(byId);
  let shown = chat.current;

  function isReady() {
    const { attaching, draft } = chat.current;
    return chat.canAsk && !attaching && !chat.objection(draft.pictures) && (draft.text.trim() || draft.pictures.length);
  }

  function update() {
    const { text, pictures } = chat.current.draft;
    const hadFocus = [send, stop].includes(document.activeElement);
    if (shown !== chat.current) forgetUndoHistory(field);
    shown = chat.current;
    if (field.value !== text) {
      field.value = text;
      fit();
    }
    stop.hidden = !chat.isBusy();
    send.hidden = chat.isBusy();
    send.disabled = !isReady();
    setText(byId("objection"), chat.objection(pictures));
    byId("attach").hidden = !connection.model?.vision;
    if (hadFocus && document.activeElement !== (chat.isBusy() ? stop : send)) focusComposer();
  }

  function fit() {
    field.style.height = "auto";
    if (field.value && field.scrollHeight) field.style.height = `${field.scrollHeight}px`;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!isReady()) return;
    const { text, pictures } = chat.current.draft;
    chat.ask(text, { pictures });
    chat.setDraft({ text: "", pictures: [] });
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
  field.addEventListener("input", () => {
    chat.setDraft({ text: field.value });
    fit();
  });
  // A phone changes the conversation while the field is out of sight, and has no height.
  new ResizeObserver(fit).observe(byId("chat"));
  stop.addEventListener("click", () => chat.stop());
  chat.addEventListener("change", update);
  update();
}

/** Takes the field out of the page and puts it back, so that Undo cannot bring back another conversation's text. */
function forgetUndoHistory(field) {
  const hadFocus = document.activeElement === field;
  field.replaceWith(field);
  if (hadFocus) field.focus();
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
