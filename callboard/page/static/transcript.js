// The open conversation. Elements are kept and updated, so focus and selection survive a stream.

import { answerView } from "./answer.js";
import { byId, el, icon, iconButton, oncePerFrame, setText } from "./dom.js";
import { askAgain, editorView } from "./editor.js";
import { describeSight } from "./prompt.js";
import { Scrolling } from "./scrolling.js";
import { thumbnails } from "./thumbnails.js";

const UNSAVED =
  "This is not saved, because the browser's storage is full or switched off. Erasing deleted conversations makes room.";

export function showTranscript(chat, connection) {
  const scrolling = new Scrolling(byId("scroller"), byId("exchanges"));
  const isLive = (exchange) => exchange.answers.some((answer) => chat.live.has(answer));
  const views = [];
  let shown = null;
  /** The arrow that was pressed since the last frame, which goes with its version. */
  let pressed = null;
  const onTurn = (arrow) => (pressed = arrow);

  const draw = oncePerFrame(() => {
    const conversation = chat.current;
    const path = conversation.path();
    const { model, models } = connection;
    const pressedAt = pressed?.getBoundingClientRect().top;
    let follows = shown !== conversation;
    shown = conversation;
    let same = 0;
    while (same < path.length && views[same]?.exchange === path[same]) same++;
    for (const view of views.splice(same)) view.element.remove();
    for (const exchange of path.slice(same)) {
      views.push(exchangeView(chat, conversation, exchange, onTurn));
      byId("exchanges").append(views.at(-1).element);
      follows ||= isLive(exchange);
    }
    const sights = describeSight(conversation, path, { vision: model?.vision, isLive });
    views.forEach((view, at) => {
      const named = models.length > 1 || model?.adapters.length > 0 || (model && view.exchange.model !== model.name);
      view.update({ ...sights[at], named, last: at === path.length - 1 });
    });
    byId("welcome").hidden = path.length > 0 || !byId("guide").hidden;
    const arrow = pressed && views[same]?.element.querySelector(`.versions [title="${pressed.title}"]`);
    pressed = null;
    if (arrow) {
      arrow.focus({ preventScroll: true });
      scrolling.hold(arrow, pressedAt);
    } else if (path.length) {
      if (follows) scrolling.follow();
      else scrolling.keepUp();
    }
  });
  chat.addEventListener("change", draw);
  draw();
}

function exchangeView(chat, conversation, exchange, onTurn) {
  const editor = editorView(chat, conversation, exchange, () => edit.focus());
  const edit = iconButton("edit", "Edit message", editor.open);
  edit.classList.add("edit");
  const words = exchange.question ? [el("p", { dir: "auto" }, exchange.question)] : [];
  const question = el("div", { class: "question" }, [edit, ...words]);
  const versions = versionsView(chat, conversation, exchange, onTurn);
  const pictures = el("div", { class: "pictures" });
  thumbnails(pictures)(exchange.pictures);
  const answers = exchange.answers.map((_, index) => answerView(chat, conversation, exchange, index));
  const [cut, error, note] = ["cut", "error", "note"].map((name) => el("p", { class: name }));
  const click = () => askAgain(chat, exchange);
  const regenerate = el("button", { type: "button", class: "regenerate", click }, [icon("again"), "Regenerate"]);
  const element = el("section", { class: answers.length > 1 ? "exchange several" : "exchange" }, [
    cut,
    pictures,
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

function versionsView(chat, conversation, exchange, onTurn) {
  const place = () => conversation.placeOf(exchange);
  const all = () => conversation.at(place());
  // From the version that is picked, since a quick second press comes before that is drawn.
  const neighbour = (move) => all()[all().indexOf(conversation.shownAt(place())) + move];
  const turn = (move) => (event) => {
    if (!neighbour(move)) return;
    onTurn(event.currentTarget);
    chat.show(neighbour(move));
  };
  const back = iconButton("back", "Earlier version", turn(-1));
  const forth = iconButton("forth", "Later version", turn(1));
  const label = el("span");
  const element = el("div", { class: "versions", "data-repeats": "" }, [back, label, forth]);

  function update() {
    element.hidden = all().length < 2;
    // Not `disabled`, which would take the focus from an arrow that has reached the end.
    back.setAttribute("aria-disabled", !neighbour(-1));
    forth.setAttribute("aria-disabled", !neighbour(1));
    setText(label, `Version ${all().indexOf(exchange) + 1} of ${all().length}`);
  }
  return { element, update };
}
