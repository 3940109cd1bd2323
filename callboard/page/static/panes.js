// Which panes are open. A narrow screen has room for one at a time, and a middling one for the chat and one more.

import { focusComposer } from "./composer.js";
import { byId } from "./dom.js";

const narrow = matchMedia("(max-width: 899px)");
const wide = matchMedia("(min-width: 1200px)");
const PANES = ["sidebar", "board"];

function setOpen(name, open) {
  byId(name).hidden = !open;
  byId(`toggle-${name}`).setAttribute("aria-expanded", open);
  byId("chat").classList.toggle("covered", !isChatShown());
}

export const isChatShown = () => !narrow.matches || PANES.every((pane) => byId(pane).hidden);

export function showChat() {
  if (narrow.matches) for (const name of PANES) setOpen(name, false);
  focusComposer();
}

export function arrangePanes() {
  const fit = () => {
    setOpen("sidebar", wide.matches);
    setOpen("board", !narrow.matches);
  };
  for (const name of PANES) {
    byId(`toggle-${name}`).addEventListener("click", () => {
      const open = byId(name).hidden;
      if (!wide.matches) for (const pane of PANES) setOpen(pane, false);
      setOpen(name, open);
    });
  }
  for (const width of [narrow, wide]) width.addEventListener("change", fit);
  fit();
  showChat();
}
