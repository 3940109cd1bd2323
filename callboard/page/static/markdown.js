// Turns markdown-it's tokens into DOM nodes. No string is ever parsed as markup, so HTML in the text is text.

import { copyButton, el } from "./dom.js";
import { highlight } from "./highlight.js";
import MarkdownIt from "./markdown-it.js";
import { formulas } from "./formulas.js";

const MAX_DEPTH = 32;
const TASK = /^\[([ xX])\] +/;

const parser = new MarkdownIt({ html: false, linkify: true }).use(formulas);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

const shownBlocks = new WeakMap();

/** Rebuilds only the blocks that changed, so a selection survives while the rest streams in. */
export function renderMarkdown(container, text) {
  const blocks = [];
  for (const token of parser.parse(text, {})) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  const keys = blocks.map((tokens) => JSON.stringify(tokens));
  const shown = shownBlocks.get(container) ?? [];
  let same = 0;
  while (same < keys.length && keys[same] === shown[same]) same++;
  for (let stale = shown.length - same; stale > 0; stale--) container.lastChild.remove();
  for (const tokens of blocks.slice(same)) build([container], tokens);
  shownBlocks.set(container, keys);
}

export function codeBlock(text, language, label = "Copy code") {
  return el("figure", { class: "code" }, [
    el("figcaption", {}, [el("span", {}, language || "text"), copyButton(label, () => text)]),
    el("pre", { tabindex: 0 }, el("code", {}, highlight(text, language.toLowerCase()))),
  ]);
}

/** `open` holds the elements that the tokens are inside, outermost first. */
function build(open, tokens) {
  tokens.forEach((token, at) => {
    const parent = open.at(-1);
    // The paragraphs of a tight list are hidden.
    if (token.hidden) return;
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting > 0) {
      open.push(open.length < MAX_DEPTH ? enter(parent, token) : parent);
    } else if (token.type === "inline") {
      if (tokens[at - 2]?.type === "list_item_open") markTask(parent, token);
      build(open, token.children);
    } else if (token.type === "image") {
      // An image is a link: loading it would tell a stranger's server what the model wrote.
      const address = token.attrGet("src");
      const holder = parent.closest("a") ? parent : parent.appendChild(link(address));
      if (token.content) build([...open, holder], token.children);
      else holder.append(address);
    } else {
      parent.append(leaf(token));
    }
  });
}

function enter(parent, token) {
  const { tag } = token;
  if (tag === "a") return parent.appendChild(link(token.attrGet("href")));
  if (tag === "table") return parent.appendChild(el("div", { class: "table", tabindex: 0 })).appendChild(el(tag));
  // The page's own headings are the first two levels.
  if (token.type === "heading_open") return parent.appendChild(el(`h${Math.min(6, Number(tag[1]) + 2)}`));
  const element = parent.appendChild(el(tag));
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (tag === "th" || tag === "td") element.className = token.attrGet("style")?.split(":")[1] ?? "left";
  return element;
}

function leaf({ type, content, info }) {
  if (type === "fence" || type === "code_block")
    return codeBlock(content.replace(/\n$/, ""), info.trim().split(/\s/)[0]);
  if (type === "code_inline") return el("code", {}, content);
  if (type === "softbreak" || type === "hardbreak") return el("br");
  return type === "hr" ? el("hr") : content;
}

function markTask(parent, { content, children: [first] }) {
  const [mark, state] = TASK.exec(content) ?? [];
  if (!mark || !first.content.startsWith(mark)) return;
  first.content = first.content.slice(mark.length);
  parent.append(el("input", { type: "checkbox", disabled: "", ...(state === " " ? {} : { checked: "" }) }));
}

const link = (href) => el("a", { href, target: "_blank", rel: "noopener noreferrer" });
