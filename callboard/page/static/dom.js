// Builds elements. A string among the children is always text, never markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes = {}, children = []) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of [children].flat()) element.append(child);
  return element;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

export function iconButton(name, label, click) {
  return el("button", { type: "button", class: "quiet", "aria-label": label, title: label, click }, icon(name));
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    await copy(getText(), button);
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers keep the clipboard API from plain HTTP, which is how a phone reaches a home server.
    const field = document.body.appendChild(el("textarea", { class: "offscreen" }, text));
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
  }
}

/** A double click is one action: its second half would land on whatever the first put under the pointer. */
export function ignoreSecondClicks() {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button") || event.target.closest("[data-repeats]")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  for (const type of ["mousedown", "click"]) document.addEventListener(type, ignore, { capture: true });
}

/** Returns a function that runs `draw` once before a coming frame, however often it is called. */
export function oncePerFrame(draw, restMs = 0) {
  let due = false;
  let rested = 0;
  const frame = () => {
    if (performance.now() < rested) return requestAnimationFrame(frame);
    due = false;
    rested = performance.now() + restMs;
    draw();
  };
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(frame);
  };
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
