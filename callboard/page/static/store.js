// What the browser keeps. docs/page.md gives the format.
//
// Each exchange has a key of its own, which only the tab that asked it writes, so no tab can overwrite another's
// words. A record that this release cannot read, because it is newer or damaged, is never written over or removed.

import { notify } from "./notices.js";

const KEY = /^callboard\.(\w+)(?:\.([^.]+))?/;

const isText = (value) => typeof value === "string";
const isExchange = ({ question, answers }) =>
  isText(question) && answers.length > 0 && answers.every((answer) => isText(answer.text));

// A check may also throw to say no.
const KINDS = {
  settings: { version: 1, check: () => true },
  conversation: {
    version: 1,
    check: ({ exchanges }) =>
      exchanges.length > 0 && exchanges.every((each) => isExchange(each) && each.answers[each.chosen]),
  },
  exchange: {
    version: 2,
    check: (record) => isExchange(record) && isText(record.id) && isText(record.after) && record.pictures.every(isText),
  },
  picks: { version: 2, check: ({ picks }) => Object.keys(picks) },
  deleted: { version: 2, check: () => true },
};

/** A name is a kind of record, then for most kinds a conversation's id, then for an exchange its own. */
const keyOf = (name) => ["callboard", ...name].join(".");

function entry(key) {
  const [, kind, conversation] = KEY.exec(key) ?? [];
  if (!Object.hasOwn(KINDS, kind)) return null;
  try {
    const record = JSON.parse(localStorage.getItem(key));
    const readable = record.version === KINDS[kind].version && KINDS[kind].check(record);
    return { key, kind, conversation, record: readable ? record : null };
  } catch {
    return { key, kind, conversation, record: null };
  }
}

export const read = (name) => entry(keyOf(name)).record;

/** Removes the record if given null. Returns whether it worked. */
export function write(name, record) {
  const key = keyOf(name);
  try {
    if (localStorage.getItem(key) !== null && !read(name)) {
      notify("Not saved: that would replace data from a newer Callboard, or data that cannot be read.");
      return false;
    }
    if (record) localStorage.setItem(key, JSON.stringify({ ...record, version: KINDS[name[0]].version }));
    else localStorage.removeItem(key);
    return true;
  } catch {
    notify("Not saved: the browser's storage is full or switched off.");
    return false;
  }
}

/** Every record of a conversation, each with its `kind`. `record` is null where it cannot be read. */
export function entries() {
  try {
    return Object.keys(localStorage)
      .map(entry)
      .filter((each) => each?.conversation);
  } catch {
    return [];
  }
}

/** Leaves only a mark, so that a tab which is still writing cannot bring the conversation back. */
export function erase(id) {
  for (const { key, kind, conversation, record } of entries()) {
    if (conversation === id && record && kind !== "deleted") localStorage.removeItem(key);
  }
  write(["deleted", id], { erased: true });
}

export function watchOtherTabs(callback) {
  addEventListener("storage", ({ key }) => {
    const changed = entry(key);
    if (changed) callback(changed);
  });
}

/** A value that lasts as long as the tab. Pass `value` to set it, or null to remove it. */
export function tabValue(name, value) {
  const key = `callboard.${name}`;
  try {
    // First, so that a value which does not fit leaves no older one behind.
    if (value !== undefined) sessionStorage.removeItem(key);
    if (isText(value)) sessionStorage.setItem(key, value);
    return sessionStorage.getItem(key);
  } catch {
    return value ?? null;
  }
}

export function newId() {
  // `crypto.randomUUID` needs HTTPS.
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (number) => number.toString(36)).join("");
}
