// The pictures of the next message: chosen, pasted or dropped.

import { byId, el, iconButton } from "./dom.js";
import { notify } from "./notices.js";
import { readPicture } from "./pictures.js";
import { tabValue } from "./store.js";

export class Attachments {
  urls = JSON.parse(tabValue("draft.pictures") ?? "[]");
  /** How many files are still being read. */
  pending = 0;
  #connection;
  #onChange;

  constructor(connection, onChange) {
    this.#connection = connection;
    this.#onChange = onChange;
    const chooser = byId("chooser");
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#add([...chooser.files]);
      chooser.value = "";
    });
    byId("message").addEventListener("paste", (event) => {
      // Office programs offer a picture of copied text beside the text.
      if (!event.clipboardData.types.includes("text/rtf")) this.#take(event, event.clipboardData);
    });
    // Left alone, a dropped file would replace the page.
    document.addEventListener(
      "dragover",
      (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
    );
    document.addEventListener("drop", (event) => this.#take(event, event.dataTransfer));
    this.#draw();
  }

  set(urls) {
    this.urls = urls;
    tabValue("draft.pictures", JSON.stringify(urls));
    this.#draw();
    this.#onChange();
  }

  #take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    if (this.#connection.model?.vision) this.#add([...files]);
    else notify("This model cannot see pictures or open files.");
  }

  async #add(files) {
    this.pending += files.length;
    this.#onChange();
    for (const file of files) {
      const url = await readPicture(file).catch(() =>
        notify(`“${file.name}” is not a picture that this browser can read.`),
      );
      this.pending--;
      this.set(url ? [...this.urls, url] : this.urls);
    }
  }

  #draw() {
    const view = (src, at) =>
      el("span", {}, [
        el("img", { src, alt: "Attached picture" }),
        iconButton("close", "Remove picture", () => this.set(this.urls.toSpliced(at, 1))),
      ]);
    byId("attachments").replaceChildren(...this.urls.map(view));
  }
}
