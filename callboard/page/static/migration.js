// Moves a draft of format 2, which belonged to its tab, into the conversation that the tab has open.

import { isUnsaved, keepPicture, loadPicture } from "./pictures.js";
import { tabValue } from "./store.js";

/** An old value goes once the new one is saved. Until then each load tries again, and doubles nothing. */
export async function migrateDraft(library, current) {
  const text = tabValue("draft") ?? "";
  const urls = JSON.parse(tabValue("draft.pictures") ?? "[]");
  const model = tabValue("model");
  if (!text && !urls.length) return;
  const conversation = library.get(tabValue("draft.conversation") ?? current.id);
  tabValue("draft.conversation", conversation.id);
  const had = await Promise.all(conversation.draft.pictures.map(loadPicture));
  const lost = conversation.draft.pictures.filter((_, at) => !had[at]);
  const kept = await Promise.all(urls.filter((url) => !had.includes(url)).map((url) => keepPicture(conversation.id, url)));

  function forgetWhatIsSaved() {
    if (library.unsavedDrafts.has(conversation)) return;
    tabValue("draft", null);
    if (conversation.draft.pictures.some(isUnsaved)) return;
    for (const name of ["draft.pictures", "draft.conversation"]) tabValue(name, null);
    library.removeEventListener("change", forgetWhatIsSaved);
  }

  const { draft } = conversation;
  library.addEventListener("change", forgetWhatIsSaved);
  library.setDraft(conversation, {
    text: draft.text.includes(text) ? draft.text : [draft.text, text].filter(Boolean).join("\n\n"),
    pictures: [...draft.pictures.filter((id) => !lost.includes(id)), ...kept],
    model: draft.model ?? model,
  });
}
