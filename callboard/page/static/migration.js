// Moves a draft of format 2, which belonged to its tab, into the conversation that the tab has open.

import { keepPicture, loadPicture } from "./pictures.js";
import { tabValue } from "./store.js";

/** The old values go only once all of the new are written. If not, the next load tries again, and doubles nothing. */
export async function migrateDraft(library, conversation) {
  const text = tabValue("draft") ?? "";
  const urls = JSON.parse(tabValue("draft.pictures") ?? "[]");
  if (!text && !urls.length) return;
  const had = await Promise.all(conversation.draft.pictures.map(loadPicture));
  const lost = conversation.draft.pictures.filter((_, at) => !had[at]);
  const kept = await Promise.all(urls.filter((url) => !had.includes(url)).map((url) => keepPicture(conversation.id, url)));
  const { draft } = conversation;
  const written = library.setDraft(conversation, {
    text: draft.text.includes(text) ? draft.text : [draft.text, text].filter(Boolean).join("\n\n"),
    pictures: [...draft.pictures.filter((id) => !lost.includes(id)), ...kept.map(({ id }) => id)],
    model: draft.model ?? tabValue("model"),
  });
  if (written && kept.every(({ saved }) => saved)) for (const name of ["draft", "draft.pictures"]) tabValue(name, null);
}
