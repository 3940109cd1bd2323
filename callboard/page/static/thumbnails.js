// A row of pictures. Each has a fixed size, so nothing moves when it has loaded.

import { el, iconButton } from "./dom.js";
import { formatOf } from "./picture-files.js";
import { loadPicture } from "./pictures.js";

/** Returns a function that shows the pictures with these ids. With `remove`, each has a button that calls it. */
export function thumbnails(row, remove) {
  let shown = "";
  const button = (id) => (remove ? [iconButton("close", "Remove picture", () => remove(id))] : []);
  return (ids) => {
    if (shown === (shown = ids.join())) return;
    row.replaceChildren(...ids.map((id) => el("span", {}, [thumbnail(id), ...button(id)])));
  };
}

function thumbnail(id) {
  const image = el("img", { alt: "Attached picture" });
  const explain = (words) => image.replaceWith(el("small", {}, words));
  loadPicture(id).then((url) => {
    if (!url) return explain("Lost picture, not sent");
    image.addEventListener("error", () => explain(`${formatOf(url)} picture, no preview`));
    image.src = url;
  });
  return image;
}
