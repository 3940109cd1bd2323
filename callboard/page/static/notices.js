// Brief messages: one for the eye, one for screen readers.

import { byId, el, iconButton } from "./dom.js";

const SHOWN_MS = 12000;
let timer;

/** `act`, if given, is offered as a button. */
export function notify(text, act, label = "Undo") {
  const area = byId("notice");
  const dismiss = () => area.replaceChildren();
  const click = () => {
    dismiss();
    act();
  };
  const action = act ? [el("button", { type: "button", click }, label)] : [];
  area.replaceChildren(el("p", {}, [el("span", {}, text), ...action, iconButton("close", "Dismiss", dismiss)]));
  clearTimeout(timer);
  timer = setTimeout(dismiss, SHOWN_MS);
}

export function announce(text) {
  byId("announcer").textContent = text;
}
