// The open conversation. Elements are kept and updated, so focus and selection survive a stream.

import { answerView } from "./answer.js";
import { focusComposer, submitOnEnter } from "./composer.js";
import { byId, el, icon, iconButton, oncePerFrame, plural, setText } from "./dom.js";

const NEAR_END_PX = 40;

export function showTranscript(chat, connection) {
  const scroller = byId("scroller");
  const views = [];

  const draw = oncePerFrame(() => {
    const { exchanges } = chat.current;
    let follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    let same = 0;
    while (same < exchanges.length && views[same]?.exchange === exchanges[same]) same++;
    for (const view of views.splice(same)) view.element.remove();
    for (const exchange of exchanges.slice(same)) {
      views.push(exchangeView(chat, exchange, views.length));
      byId("exchanges").append(views.at(-1).element);
      follows = true;
    }
    for (const view of views) view.update();
    byId("welcome").hidden = exchanges.length > 0;
    if (follows && exchanges.length) scroller.scrollTop = scroller.scrollHeight;
  });
  chat.addEventListener("change", draw);
  connection.addEventListener("state", draw);
  draw();
}

function exchangeView(chat, exchange, position) {
  const askAgain = (question) => {
    chat.ask(question, position);
    focusComposer();
  };
  const edit = iconButton("edit", "Edit message", () => openEditor(chat, question, exchange, position, askAgain));
  const question = el("div", { class: "question" }, [edit, el("p", { dir: "auto" }, exchange.question)]);
  const answers = exchange.answers.map((_, index) => answerView(chat, exchange, index));
  const error = el("p", { class: "error" });
  const click = () => askAgain(exchange.question);
  const regenerate = el("button", { type: "button", class: "regenerate", click }, [icon("again"), "Regenerate"]);
  const element = el("section", { class: answers.length > 1 ? "exchange several" : "exchange" }, [
    question,
    el("div", { class: "answers" }, answers.map((answer) => answer.element)),
    error,
    regenerate,
  ]);

  function update() {
    for (const answer of answers) answer.update();
    setText(error, exchange.error ?? "");
    error.hidden = !exchange.error;
    edit.disabled = !chat.canAsk;
    regenerate.hidden = !chat.canAsk || exchange !== chat.current.exchanges.at(-1);
  }
  return { exchange, element, update };
}

function openEditor(chat, question, exchange, position, askAgain) {
  const later = chat.current.exchanges.length - position - 1;
  const field = el("textarea", { "aria-label": "Edited message", rows: 3, dir: "auto" }, exchange.question);
  const close = () => {
    form.replaceWith(question);
    question.querySelector("button").focus();
  };
  const submit = (event) => {
    event.preventDefault();
    if (field.value.trim() && chat.canAsk) askAgain(field.value);
  };
  const keydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    close();
  };
  const form = el("form", { class: "editor", submit, keydown }, [
    field,
    el("footer", {}, [
      el("span", {}, later ? `Sending removes ${plural(later, "later question")}.` : ""),
      el("button", { type: "button", click: close }, "Cancel"),
      el("button", { class: "primary" }, "Send edit"),
    ]),
  ]);
  submitOnEnter(field);
  question.replaceWith(form);
  field.focus();
  field.setSelectionRange(field.value.length, field.value.length);
}
