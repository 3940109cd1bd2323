// The list of conversations, and of the deleted ones.

import { byId, el, iconButton, oncePerFrame, plural, setText } from "./dom.js";
import { notify } from "./notices.js";

const TITLE_LENGTH = 80;

export function showSidebar(chat, onSelect) {
  const { library } = chat;
  let shown = "";
  const select = (id) => {
    chat.select(id);
    onSelect();
  };

  function remove(conversation) {
    const wasOpen = conversation === chat.current;
    if (wasOpen) chat.select();
    if (!library.setDeleted(conversation, true)) {
      if (wasOpen) chat.select(conversation.id);
      // Deleting writes a mark, so erasing is the only way to make room in a full storage.
      const words = "Not deleted: the browser's storage is full or switched off.";
      return notify(words, () => erase([conversation], `“${describe(conversation).title}”`), "Erase it for good");
    }
    notify("Conversation deleted.", () =>
      wasOpen ? chat.restore(conversation) : library.setDeleted(conversation, false),
    );
    byId("new").focus();
  }

  function erase(conversations, what) {
    if (!confirm(`Erase ${what}? This cannot be undone.`)) return;
    if (conversations.includes(chat.current)) chat.select();
    for (const conversation of conversations) library.erase(conversation);
    notify(`Erased ${what}.`);
  }

  function eraseDeleted() {
    const deleted = library.list({ deleted: true });
    erase(deleted, plural(deleted.length, "deleted conversation"));
  }

  function row({ id, title, current, busy }) {
    const attributes = { type: "button", class: busy ? "title busy" : "title", "aria-current": current };
    return el("li", {}, [
      el("button", { ...attributes, click: () => select(id) }, title),
      iconButton("trash", `Delete “${title}”`, () => remove(library.get(id))),
    ]);
  }

  function deletedRow({ id, title }) {
    const restore = iconButton("again", `Restore “${title}”`, () => chat.restore(library.get(id)));
    return el("li", {}, [el("span", { class: "title" }, title), restore]);
  }

  const describe = (conversation) => ({
    id: conversation.id,
    title: conversation.title.slice(0, TITLE_LENGTH),
    current: conversation === chat.current,
    busy: chat.isBusy(conversation),
  });

  const draw = oncePerFrame(() => {
    const [kept, deleted] = [false, true].map((deleted) => library.list({ deleted }).map(describe));
    if (shown === (shown = JSON.stringify([kept, deleted]))) return;
    byId("conversations").replaceChildren(...kept.map(row));
    byId("deleted").replaceChildren(...deleted.map(deletedRow));
    byId("bin").hidden = !deleted.length;
    setText(byId("bin-title"), `Deleted (${deleted.length})`);
    setText(byId("saved-count"), kept.length ? String(kept.length) : "");
  });

  if (library.unreadable) {
    const what = plural(library.unreadable, "conversation");
    byId("kept").append(` ${what} cannot be read by this version, and will be left untouched.`);
  }
  byId("new").addEventListener("click", () => select());
  byId("erase").addEventListener("click", eraseDeleted);
  chat.addEventListener("change", draw);
  draw();
}
