// What the browser keeps. docs/applications.md gives the format.
//
// Each conversation has a key of its own, so that two tabs do not overwrite each other's. A record that this
// release cannot read, because it is newer or damaged, is never written over or removed.

import { notify } from "./notices.js";

const VERSION = 1;
const CONVERSATION = "callboard.conversation.";
const SETTINGS = "callboard.settings";

const isAnswer = (answer) => typeof answer?.text === "string";
const isExchange = (exchange) =>
  typeof exchange?.question === "string" &&
  Array.isArray(exchange.answers) &&
  exchange.answers.every(isAnswer) &&
  isAnswer(exchange.answers[exchange.chosen]);
const isConversation = (key, record) =>
  key === CONVERSATION + record.id &&
  Array.isArray(record.exchanges) &&
  record.exchanges.length > 0 &&
  record.exchanges.every(isExchange);

function read(key) {
  try {
    const record = JSON.parse(localStorage.getItem(key));
    return record.version === VERSION && (key === SETTINGS || isConversation(key, record)) ? record : null;
  } catch {
    return null;
  }
}

function change(key, record) {
  try {
    if (localStorage.getItem(key) !== null && !read(key)) {
      notify("Not saved: that would replace data from a newer Callboard, or data that cannot be read.");
    } else if (record) {
      localStorage.setItem(key, JSON.stringify({ ...record, version: VERSION }));
    } else {
      localStorage.removeItem(key);
    }
  } catch {
    notify("Not saved: the browser's storage is full or switched off.");
  }
}

function conversationKeys() {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(CONVERSATION));
  } catch {
    return [];
  }
}

export function loadConversations() {
  const records = conversationKeys().map(read);
  return { conversations: records.filter(Boolean), unreadable: records.filter((record) => !record).length };
}

export const saveConversation = (conversation) => change(CONVERSATION + conversation.id, conversation);
export const removeConversation = (id) => change(CONVERSATION + id, null);
export const loadSettings = () => read(SETTINGS) ?? {};
export const saveSettings = (settings) => change(SETTINGS, settings);

/** Calls back with an id and its conversation, or null, whenever another tab changes one. */
export function watchOtherTabs(callback) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(CONVERSATION)) callback(key.slice(CONVERSATION.length), read(key));
  });
}

/** A value that lasts as long as the tab. Pass `value` to set it. */
export function tabValue(name, value) {
  try {
    if (value !== undefined) sessionStorage.setItem(`callboard.${name}`, value);
    return sessionStorage.getItem(`callboard.${name}`);
  } catch {
    return value ?? null;
  }
}
