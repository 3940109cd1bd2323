// The list of conversations.

import { byId, el, iconButton, oncePerFrame, plural } from "./dom.js";
import { notify } from "./notices.js";

const TITLE_LENGTH = 80;

export function showSidebar(chat, onSelect) {
  let shown = "";
  const select = (id) => {
    chat.select(id);
    onSelect();
  };

  function remove(conversation) {
    chat.remove(conversation);
    notify("Conversation deleted.", () => chat.keep(conversation));
    byId("new").focus();
  }

  function row({ id, title, current, busy }) {
    const attributes = { type: "button", class: busy ? "title busy" : "title", "aria-current": current };
    return el("li", {}, [
      el("button", { ...attributes, click: () => select(id) }, title),
      iconButton("trash", `Delete “${title}”`, () => remove(chat.conversations.get(id))),
    ]);
  }

  const draw = oncePerFrame(() => {
    const newestFirst = [...chat.conversations.values()].sort((a, b) => b.updated - a.updated);
    const rows = newestFirst.map((conversation) => ({
      id: conversation.id,
      title: conversation.exchanges[0].question.trim().slice(0, TITLE_LENGTH),
      current: conversation === chat.current,
      busy: chat.isBusy(conversation),
    }));
    if (shown === (shown = JSON.stringify(rows))) return;
    byId("conversations").replaceChildren(...rows.map(row));
  });

  if (chat.unreadable) {
    const what = plural(chat.unreadable, "conversation");
    byId("kept").append(` ${what} cannot be read by this version, and will be left untouched.`);
  }
  byId("new").addEventListener("click", () => select());
  chat.addEventListener("change", draw);
  draw();
}
