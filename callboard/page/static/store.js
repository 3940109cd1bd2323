// What the browser keeps.
//
// localStorage has JSON records. Each has a `version`, the format in which its kind last changed, and every later
// release reads it. One that cannot be read, because it is newer or damaged, is never written over or removed.
// The keys follow "callboard.":
//
//   settings (1)           Any of `system`, `theme`, `n`, `temperature`, `top_p`, `top_k`, `min_p`, `repeat_penalty`,
//                          `max_tokens` and `seed`. A missing or null one means the default.
//   conversation.<c> (1)   `id`, `updated` and a list of `exchanges`, each with `question`, `answers`, the index `chosen`
//                          and perhaps `error`. It is read and never rewritten. An exchange's id is its index.
//   exchange.<c>.<id> (2)  `id`, `question`, `answers`, `model`, the ids of its `pictures`, perhaps `error`, and `created`
//                          in milliseconds since 1970. `after` is its place: "<exchange id>.<answer index>", or empty at
//                          the start. `saw` is that answer's length when it was asked, and `first_seen` the id of the
//                          oldest exchange in its prompt. Only the tab that asked it writes it, so tabs lose no words.
//   picks.<c> (2)          `picks` maps a place to the exchange shown there, and an exchange to its answer in use.
//   deleted.<c> (2)        `erased` is true once the conversation's other records are gone.
//   draft.<c> (3)          `text`, the ids of its `pictures`, `updated`, and `model`: [name, adapter] as JSON, or null.
//
// An answer has `text`, `reasoning`, a `finish_reason` (null if it was interrupted), and perhaps the protocol's `usage`
// and `cut_by`: "settings", "server" or "context".
//
// The IndexedDB database "callboard" has the store "pictures", with data URLs under "<c>.<id>".
//
// sessionStorage has what belongs to a tab: `key`, the open `conversation`, the last `model`, `picks.<c>`, and an open
// editor's `edit.<c>.<id>` and `edit.<c>.<id>.pictures`. Format 2 also had `draft` and `draft.pictures` there, which
// migration.js moves. Until they are saved, `draft.conversation` says where to.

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
  draft: { version: 3, check: ({ text, pictures }) => isText(text) && pictures.every(isText) },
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

/** Removes this tab's picks and open editors of a conversation. */
export function eraseTabValues(id) {
  try {
    for (const key of Object.keys(sessionStorage)) if (KEY.exec(key)?.[2] === id) sessionStorage.removeItem(key);
  } catch {
    // A storage that is switched off holds nothing.
  }
}

export function newId() {
  // `crypto.randomUUID` needs HTTPS.
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (number) => number.toString(36)).join("");
}
