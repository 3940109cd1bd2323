// Every conversation in this browser, kept in step with the store and with the other tabs.

import { Conversation, emptyDraft } from "./conversation.js";
import { erasePictures, isUnsaved } from "./pictures.js";
import * as store from "./store.js";

/** Dispatches "change", and "deleted" with a conversation that this tab or another has deleted. */
export class Library extends EventTarget {
  /** Exchanges that the browser would not store, each with its conversation. */
  unsaved = new Map();
  /** Conversations whose draft it would not store. This tab has the only copy, so no other tab replaces it. */
  unsavedDrafts = new Set();
  #conversations = new Map();

  constructor() {
    super();
    const entries = store.entries();
    for (const entry of entries) this.#adopt(entry);
    // What a tab wrote in the moment that another erased its conversation.
    for (const { kind, conversation } of entries) {
      if (kind !== "deleted" && this.get(conversation).erased) store.erase(conversation);
    }
    // A title is that of the version which is picked.
    for (const conversation of this.#conversations.values()) this.loadPicks(conversation);
    this.unreadable = new Set(entries.filter(({ record }) => !record).map((entry) => entry.conversation)).size;
    store.watchOtherTabs((entry) => entry.conversation && this.#adopt(entry));
    addEventListener("beforeunload", (event) => this.#wouldLoseWork && event.preventDefault());
  }

  get #wouldLoseWork() {
    const atRisk = (each) =>
      each.attaching || each.pictures.some(isUnsaved) || (this.unsavedDrafts.has(each) && !each.isEmpty);
    return this.unsaved.size > 0 || [...this.#conversations.values()].some((each) => !each.erased && atRisk(each));
  }

  get(id) {
    if (!this.#conversations.has(id)) this.#conversations.set(id, new Conversation(id));
    return this.#conversations.get(id);
  }

  /** Newest first. */
  list({ deleted }) {
    const kept = [...this.#conversations.values()].filter((each) => !each.erased && !each.isEmpty);
    const time = (each) => each.updated || each.draft.updated;
    return kept.filter((each) => each.deleted === deleted).sort((a, b) => time(b) - time(a));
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

  setDraft(conversation, changes) {
    conversation.draft = { ...conversation.draft, ...changes, updated: Date.now() };
    this.#writeDraft(conversation);
    this.dispatchEvent(new Event("change"));
  }

  #writeDraft(conversation) {
    const { id, erased, isEmpty, draft } = conversation;
    const saved = erased || store.write(["draft", id], isEmpty ? null : draft);
    this.unsavedDrafts[saved ? "delete" : "add"](conversation);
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

  /** Returns whether it worked. If not, nothing has changed. */
  setDeleted(conversation, deleted) {
    const done = !conversation.erased && store.write(["deleted", conversation.id], deleted ? { erased: false } : null);
    if (done) this.#mark(conversation, deleted);
    return done;
  }

  erase(conversation) {
    conversation.erased = true;
    store.erase(conversation.id);
    if (conversation.pictures.length) erasePictures(conversation.id);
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
    if (kind === "draft" && !this.unsavedDrafts.has(conversation)) conversation.draft = record ?? emptyDraft();
    this.dispatchEvent(new Event("change"));
  }

  #mark(conversation, deleted) {
    conversation.deleted = deleted;
    if (conversation.erased) {
      store.eraseTabValues(conversation.id);
      // Erasing makes room.
      this.#writeUnsaved();
      for (const each of [...this.unsavedDrafts]) this.#writeDraft(each);
    }
    if (deleted) this.dispatchEvent(new CustomEvent("deleted", { detail: conversation }));
    this.dispatchEvent(new Event("change"));
  }
}
