// The open conversation. Elements are kept and updated, so focus and selection survive a stream.

import { answerView } from "./answer.js";
import { byId, el, icon, iconButton, oncePerFrame, setText } from "./dom.js";
import { askAgain, editorView } from "./editor.js";
import { loadPicture } from "./pictures.js";
import { describeSight } from "./prompt.js";

const NEAR_END_PX = 40;
const UNSAVED =
  "This is not saved, because the browser's storage is full or switched off. Erasing deleted conversations makes room.";

export function showTranscript(chat, connection) {
  const scroller = byId("scroller");
  const isLive = (exchange) => exchange.answers.some((answer) => chat.live.has(answer));
  const views = [];
  let shown = null;

  const draw = oncePerFrame(() => {
    const conversation = chat.current;
    const path = conversation.path();
    const { model, models } = connection;
    const focused = document.activeElement;
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    let follows = atEnd || shown !== conversation;
    shown = conversation;
    let same = 0;
    while (same < path.length && views[same]?.exchange === path[same]) same++;
    for (const view of views.splice(same)) view.element.remove();
    for (const exchange of path.slice(same)) {
      views.push(exchangeView(chat, conversation, exchange));
      byId("exchanges").append(views.at(-1).element);
      follows ||= isLive(exchange);
    }
    const sights = describeSight(conversation, path, { vision: model?.vision, isLive });
    views.forEach((view, at) => {
      const named = models.length > 1 || model?.adapters.length > 0 || (model && view.exchange.model !== model.name);
      view.update({ ...sights[at], named, last: at === path.length - 1 });
    });
    // The arrow that was pressed has gone with its version.
    if (!focused.isConnected && focused.closest(".versions"))
      views[same]?.element.querySelector(".versions :enabled")?.focus();
    byId("welcome").hidden = path.length > 0 || !byId("guide").hidden;
    if (follows && path.length) scroller.scrollTop = scroller.scrollHeight;
  });
  chat.addEventListener("change", draw);
  draw();
}

function exchangeView(chat, conversation, exchange) {
  const editor = editorView(chat, conversation, exchange, () => edit.focus());
  const edit = iconButton("edit", "Edit message", editor.open);
  edit.classList.add("edit");
  const words = exchange.question ? [el("p", { dir: "auto" }, exchange.question)] : [];
  const question = el("div", { class: "question" }, [edit, ...words]);
  const versions = versionsView(chat, conversation, exchange);
  const answers = exchange.answers.map((_, index) => answerView(chat, conversation, exchange, index));
  const [cut, error, note] = ["cut", "error", "note"].map((name) => el("p", { class: name }));
  const click = () => askAgain(chat, exchange, exchange.question);
  const regenerate = el("button", { type: "button", class: "regenerate", click }, [icon("again"), "Regenerate"]);
  const element = el("section", { class: answers.length > 1 ? "exchange several" : "exchange" }, [
    cut,
    el("div", { class: "pictures" }, exchange.pictures.map(pictureView)),
    editor.element,
    question,
    versions.element,
    el(
      "div",
      { class: "answers" },
      answers.map((answer) => answer.element),
    ),
    error,
    note,
    regenerate,
  ]);

  function update(sight) {
    for (const part of [editor, versions, ...answers]) part.update(sight);
    setText(cut, sight.cut);
    setText(error, exchange.error ?? "");
    setText(note, chat.library.unsaved.has(exchange) ? `${sight.note} ${UNSAVED}` : sight.note);
    element.classList.toggle("unseen", !sight.seen);
    edit.disabled = !chat.canAsk;
    regenerate.hidden = !chat.canAsk || !sight.last;
  }
  return { exchange, element, update };
}

function versionsView(chat, conversation, exchange) {
  const all = () => conversation.at(conversation.placeOf(exchange));
  const neighbour = (move) => all()[all().indexOf(exchange) + move];
  const back = iconButton("back", "Earlier version", () => chat.show(neighbour(-1)));
  const forth = iconButton("forth", "Later version", () => chat.show(neighbour(1)));
  const label = el("span");
  const element = el("div", { class: "versions", "data-repeats": "" }, [back, label, forth]);

  function update() {
    element.hidden = all().length < 2;
    [back.disabled, forth.disabled] = [!neighbour(-1), !neighbour(1)];
    setText(label, `Version ${all().indexOf(exchange) + 1} of ${all().length}`);
  }
  return { element, update };
}

function pictureView(id) {
  const image = el("img", { alt: "Attached picture" });
  loadPicture(id).then((url) => {
    if (url) image.src = url;
    else
      image.replaceWith(
        el("p", { class: "note" }, "The browser no longer has this picture, so the model does not see it."),
      );
  });
  return image;
}
