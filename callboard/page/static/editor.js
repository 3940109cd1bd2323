// Asking a question again, as it was or in other words.

import { focusComposer, submitOnEnter } from "./composer.js";
import { el, plural, setText } from "./dom.js";
import { notify } from "./notices.js";
import { tabValue } from "./store.js";
import { thumbnails } from "./thumbnails.js";

/** Discarded edits that Undo has asked back, by exchange. The view that had one may be gone by then. */
const recalled = new Map();

/** A model that cannot see still answers the text, so only a message without any is held back. */
const objection = (chat, { question, pictures }) => (question.trim() ? "" : chat.objection(pictures));

export function askAgain(chat, exchange, { question, pictures } = exchange) {
  const reason = objection(chat, { question, pictures });
  if (reason) return notify(reason);
  const conversation = chat.current;
  const later = conversation.countLater(exchange);
  if (later) {
    notify(`The earlier version keeps its ${plural(later, "later question")}.`, () => {
      chat.stop(conversation);
      chat.show(exchange, conversation);
    });
  }
  chat.ask(question, { pictures, replaced: exchange });
  focusComposer();
}

/** An open editor keeps its text and pictures through a reload, or a visit to another conversation. */
export function editorView(chat, conversation, exchange, onCancel) {
  const name = `edit.${conversation.id}.${exchange.id}`;
  let pictures = [];
  const edit = () => ({ question: field.value, pictures });
  const isReady = () => chat.canAsk && (field.value.trim() || pictures.length) && !objection(chat, edit());
  const field = el("textarea", { "aria-label": "Edited message", rows: 3, dir: "auto", input: keep });
  const row = el("div", { class: "pictures" });
  const showPictures = thumbnails(row, (id) => open({ ...edit(), pictures: pictures.filter((each) => each !== id) }));
  const warning = el("span");
  const send = el("button", { class: "primary" }, "Send edit");

  function keep() {
    tabValue(name, element.hidden ? null : field.value);
    tabValue(`${name}.pictures`, element.hidden ? null : JSON.stringify(pictures));
    update();
  }
  function show(message) {
    element.hidden = !message;
    field.value = message?.question ?? "";
    pictures = message?.pictures ?? [];
    showPictures(pictures);
    keep();
  }
  function cancel() {
    const discarded = edit();
    if (discarded.question !== exchange.question || pictures.length !== exchange.pictures.length) {
      notify("The edit was discarded.", () => {
        recalled.set(exchange, discarded);
        chat.select(conversation.id);
        chat.show(exchange, conversation);
      });
    }
    show(null);
    onCancel();
  }
  function submit(event) {
    event.preventDefault();
    if (!isReady()) return;
    askAgain(chat, exchange, edit());
    show(null);
  }
  function keydown(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    // An input method uses Escape to drop a word.
    if (!event.isComposing) cancel();
  }
  function update() {
    const message = recalled.get(exchange);
    // Only a field that is in the page can take the focus.
    if (element.isConnected && recalled.delete(exchange)) return open(message);
    if (element.hidden) return;
    const later = conversation.countLater(exchange);
    const branch = later ? `This starts a new version, without the ${plural(later, "later question")}.` : "";
    setText(warning, `${chat.objection(pictures)} ${branch}`.trim());
    send.disabled = !isReady();
  }
  function open(message) {
    show(message);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }

  const footer = el("footer", {}, [warning, el("button", { type: "button", click: cancel }, "Cancel"), send]);
  const element = el("form", { class: "editor", submit, keydown }, [row, field, footer]);
  submitOnEnter(field);
  const question = tabValue(name);
  show(question === null ? null : { question, pictures: JSON.parse(tabValue(`${name}.pictures`)) ?? exchange.pictures });
  return { element, update, open: () => open(exchange) };
}
