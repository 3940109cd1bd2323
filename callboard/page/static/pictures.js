// The pictures that the browser keeps, as data URLs. They are in IndexedDB, since a few would fill localStorage.

import { notify } from "./notices.js";
import { newId } from "./store.js";

const known = new Map();
const unsaved = new Set();
let database;

/** Whether the browser would not store it. It can still be shown and sent until a reload. */
export const isUnsaved = (id) => unsaved.has(id);

/** Stores a picture, and gives its new id. */
export async function keepPicture(conversationId, url) {
  const id = `${conversationId}.${newId()}`;
  known.set(id, url);
  try {
    await transact("readwrite", (pictures) => pictures.put(url, id));
  } catch {
    notify("The picture was not saved: the browser's storage is full or switched off.");
    unsaved.add(id);
  }
  return id;
}

/** Gives undefined for one that the browser no longer has. */
export async function loadPicture(id) {
  if (!known.get(id)) known.set(id, await transact("readonly", (pictures) => pictures.get(id)).catch(() => undefined));
  return known.get(id);
}

export function erasePicture(id) {
  known.delete(id);
  erase(id);
}

export const erasePictures = (conversationId) =>
  erase(IDBKeyRange.bound(`${conversationId}.`, `${conversationId}.\uffff`));

function erase(keys) {
  transact("readwrite", (pictures) => pictures.delete(keys)).catch(() => notify("The pictures could not be erased."));
}

async function transact(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("callboard", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = reject;
  });
  const transaction = (await database).transaction("pictures", mode);
  const request = act(transaction.objectStore("pictures"));
  transaction.commit();
  await new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
  return request.result;
}
