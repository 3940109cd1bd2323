// The pictures of a draft: chosen, pasted or dropped.

import { byId } from "./dom.js";
import { notify } from "./notices.js";
import { formatOf, readPicture } from "./picture-files.js";
import { erasePicture, isUnsaved, keepPicture } from "./pictures.js";
import { thumbnails } from "./thumbnails.js";

export function showAttachments(chat, connection) {
  function take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    if (connection.model?.vision) attach(chat, [...files]);
    else notify("This model cannot see pictures or open files.");
  }
  function remove(id) {
    chat.setDraft({ pictures: chat.current.draft.pictures.filter((each) => each !== id) });
    if (!chat.current.pictures.includes(id)) erasePicture(id);
  }

  const chooser = byId("chooser");
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attach(chat, [...chooser.files]);
    chooser.value = "";
  });
  byId("message").addEventListener("paste", (event) => {
    // Office programs offer a picture of copied text beside the text.
    if (!event.clipboardData.types.includes("text/rtf")) take(event, event.clipboardData);
  });
  // Left alone, a dropped file would replace the page.
  document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.addEventListener("drop", (event) => take(event, event.dataTransfer));
  const show = thumbnails(byId("attachments"), remove);
  chat.addEventListener("change", () => show(chat.current.draft.pictures));
  show(chat.current.draft.pictures);
}

/** The files go to the conversation that is open now, even if another is by the time they are read. */
async function attach(chat, files) {
  const conversation = chat.current;
  // One notice for all, since each replaces the one before.
  const remarks = [];
  conversation.attaching += files.length;
  chat.setDraft({});
  for (const file of files) {
    const { url, undecoded } = await readPicture(file).catch(() => ({}));
    const id = url && (await keepPicture(conversation.id, url));
    if (!url) remarks.push(`“${file.name}” is not a picture that this browser can read.`);
    if (undecoded) remarks.push(`This browser cannot show “${file.name}” (${formatOf(url)}), so it is sent as it is.`);
    if (isUnsaved(id)) remarks.push(`“${file.name}” will not survive a reload: the storage is full or switched off.`);
    conversation.attaching--;
    chat.setDraft(id ? { pictures: [...conversation.draft.pictures, id] } : {}, conversation);
  }
  if (remarks.length) notify(remarks.join(" "));
}
