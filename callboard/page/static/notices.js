// Brief messages: one for the eye, one for screen readers.

import { byId, el, iconButton } from "./dom.js";

const SHOWN_MS = 12000;
let timer;

/** `undo`, if given, is offered as a button. */
export function notify(text, undo) {
  const area = byId("notice");
  const dismiss = () => area.replaceChildren();
  const click = () => {
    dismiss();
    undo();
  };
  const action = undo ? [el("button", { type: "button", click }, "Undo")] : [];
  area.replaceChildren(el("p", {}, [el("span", {}, text), ...action, iconButton("close", "Dismiss", dismiss)]));
  clearTimeout(timer);
  timer = setTimeout(dismiss, SHOWN_MS);
}

export function announce(text) {
  byId("announcer").textContent = text;
}
