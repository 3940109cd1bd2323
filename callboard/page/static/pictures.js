// Pictures, as data URLs. They are kept in IndexedDB, since a few would fill localStorage.

import { notify } from "./notices.js";
import { newId } from "./store.js";

const LONGEST_SIDE = 1568;
const JPEG_QUALITY = 0.92;

const known = new Map();
let database;

/** Upright, on white and no larger than models use, whatever the file was. Every later request carries it again. */
export async function readPicture(file) {
  const image = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

/** Returns the picture's id. */
export function keepPicture(conversationId, url) {
  const id = `${conversationId}.${newId()}`;
  const written = transact("readwrite", (pictures) => pictures.put(url, id)).catch(() =>
    notify("The picture was not saved: the browser's storage is full or switched off."),
  );
  // It is neither shown nor sent until it is written, since a reload would end the write.
  known.set(id, written.then(() => url));
  return id;
}

/** Gives undefined for one that the browser no longer has. */
export async function loadPicture(id) {
  if (!known.get(id)) known.set(id, await transact("readonly", (pictures) => pictures.get(id)).catch(() => undefined));
  return known.get(id);
}

export function erasePictures(conversationId) {
  const all = IDBKeyRange.bound(`${conversationId}.`, `${conversationId}.\uffff`);
  transact("readwrite", (pictures) => pictures.delete(all)).catch(() => notify("The pictures could not be erased."));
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
