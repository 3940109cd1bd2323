// Every conversation in this browser, kept in step with the store and with the other tabs.

import { Conversation } from "./conversation.js";
import { erasePictures } from "./pictures.js";
import * as store from "./store.js";

/** Dispatches "change", and "deleted" with a conversation that this tab or another has deleted. */
export class Library extends EventTarget {
  /** Exchanges that the browser would not store, each with its conversation. */
  unsaved = new Map();
  #conversations = new Map();

  constructor() {
    super();
    const entries = store.entries();
    for (const entry of entries) this.#adopt(entry);
    // What a tab wrote in the moment that another erased its conversation.
    for (const { kind, conversation } of entries) {
      if (kind === "exchange" && this.get(conversation).erased) store.erase(conversation);
    }
    this.unreadable = new Set(entries.filter(({ record }) => !record).map((entry) => entry.conversation)).size;
    store.watchOtherTabs((entry) => entry.conversation && this.#adopt(entry));
    addEventListener("beforeunload", (event) => this.unsaved.size && event.preventDefault());
  }

  get(id) {
    if (!this.#conversations.has(id)) this.#conversations.set(id, new Conversation(id));
    return this.#conversations.get(id);
  }

  /** Newest first. */
  list({ deleted }) {
    const kept = [...this.#conversations.values()].filter((each) => !each.erased && each.at("").length);
    return kept.filter((each) => each.deleted === deleted).sort((a, b) => b.updated - a.updated);
  }

  save(conversation, exchange) {
    this.unsaved.set(exchange, conversation);
    this.#writeUnsaved();
  }

  #writeUnsaved() {
    for (const [each, { id, erased }] of this.unsaved) {
      if (erased || store.write(["exchange", id, each.id], each)) this.unsaved.delete(each);
    }
  }

  loadPicks(conversation) {
    // This tab stays on its own branch, whichever one another tab went to last.
    const own = JSON.parse(store.tabValue(`picks.${conversation.id}`) ?? "{}");
    Object.assign(conversation.picks, store.read(["picks", conversation.id])?.picks, own);
  }

  pick(conversation, key, value) {
    conversation.picks[key] = value;
    store.tabValue(`picks.${conversation.id}`, JSON.stringify(conversation.picks));
    const name = ["picks", conversation.id];
    store.write(name, { picks: { ...store.read(name)?.picks, ...conversation.picks } });
    this.dispatchEvent(new Event("change"));
  }

  setDeleted(conversation, deleted) {
    if (conversation.erased) return;
    store.write(["deleted", conversation.id], deleted ? { erased: false } : null);
    this.#mark(conversation, deleted);
  }

  erase(conversation) {
    conversation.erased = true;
    store.erase(conversation.id);
    if ([...conversation.exchanges.values()].some(({ pictures }) => pictures.length)) erasePictures(conversation.id);
    this.#mark(conversation, true);
  }

  #adopt({ kind, conversation: id, record }) {
    const conversation = this.get(id);
    if (kind === "deleted") {
      conversation.erased = Boolean(record?.erased);
      return this.#mark(conversation, Boolean(record));
    }
    if (record && kind === "conversation") conversation.addList(record);
    if (record && kind === "exchange") conversation.add(record);
    this.dispatchEvent(new Event("change"));
  }

  #mark(conversation, deleted) {
    conversation.deleted = deleted;
    // Erasing makes room.
    if (conversation.erased) this.#writeUnsaved();
    if (deleted) this.dispatchEvent(new CustomEvent("deleted", { detail: conversation }));
    this.dispatchEvent(new Event("change"));
  }
}
