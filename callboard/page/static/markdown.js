// Markdown's blocks, built as DOM nodes. HTML in the text is text.

import { copyButton, el } from "./dom.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const shownSources = new WeakMap();

/** Rebuilds only the blocks that changed, so a selection survives while the rest streams in. */
export function renderMarkdown(container, text) {
  const blocks = readBlocks(text.replaceAll("\r\n", "\n").split("\n"), 0);
  const shown = shownSources.get(container) ?? [];
  let same = 0;
  while (same < blocks.length && blocks[same].source === shown[same]) same++;
  for (let stale = shown.length - same; stale > 0; stale--) container.lastChild.remove();
  for (const block of blocks.slice(same)) container.append(block.build());
  shownSources.set(container, blocks.map((block) => block.source));
}

// Each reader returns null, or where its block ends and how to build it.
const READERS = [code, heading, rule, quote, list, table];

function readBlocks(lines, depth) {
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    const [end, build] = read(lines, at, depth) ?? paragraph(lines, at, depth);
    blocks.push({ source: lines.slice(at, end).join("\n"), build });
    at = end;
  }
  return blocks;
}

function read(lines, at, depth) {
  for (const reader of depth < MAX_DEPTH ? READERS : []) {
    const block = reader(lines, at, depth);
    if (block) return block;
  }
  return null;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const nested = (lines, depth) => readBlocks(lines, depth + 1).map((block) => block.build());

function endOf(lines, from, continues) {
  let end = from;
  while (end < lines.length && continues(lines[end], end)) end++;
  return end;
}

function paragraph(lines, at, depth) {
  const end = endOf(lines, at + 1, (line, index) => !isBlank(line) && !read(lines, index, depth));
  return [end, () => el("p", {}, renderInline(lines.slice(at, end).join("\n")))];
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const end = endOf(lines, at + 1, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  const build = () => {
    const text = lines.slice(at + 1, end).map((line) => unindent(line, indent.length)).join("\n");
    return el("figure", { class: "code" }, [
      el("figcaption", {}, [el("span", {}, language || "text"), copyButton("Copy code", () => text)]),
      el("pre", { tabindex: 0 }, el("code", {}, highlight(text, language.toLowerCase()))),
    ]);
  };
  return [end + 1, build];
}

function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  // The page's own headings are the first two levels.
  return match && [at + 1, () => el(`h${Math.min(6, match[1].length + 2)}`, {}, renderInline(match[2]))];
}

function rule(lines, at) {
  return /^(-{3,}|\*{3,}|_{3,})$/.test(lines[at].replaceAll(" ", "")) ? [at + 1, () => el("hr")] : null;
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at ? [end, () => el("blockquote", {}, nested(inner(), depth))] : null;
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const inside = first[1].length + 2;
  const items = [];
  let end = at;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && !item[2] === !first[2]; ) {
    const start = end;
    end = endOf(lines, start + 1, (line) => isBlank(line) || indentOf(line) >= inside);
    const rest = lines.slice(start + 1, end).map((line) => unindent(line, item[0].length));
    items.push([lines[start].slice(item[0].length), ...rest]);
  }
  const children = () => items.map((item) => el("li", {}, nested(item, depth)));
  return [end, () => (first[2] ? el("ol", { start: first[2] }, children()) : el("ul", {}, children()))];
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const columns = cells(lines[at + 1]);
  if (!columns.every((column) => /^:?-+:?$/.test(column))) return null;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const sides = columns.map((column) => (!column.endsWith(":") ? "left" : column[0] === ":" ? "center" : "right"));
  const row = (line, tag) =>
    el("tr", {}, cells(line).map((cell, index) => el(tag, { class: sides[index] ?? "left" }, renderInline(cell))));
  const body = () => lines.slice(at + 2, end).map((line) => row(line, "td"));
  const parts = () => [el("thead", {}, row(lines[at], "th")), el("tbody", {}, body())];
  return [end, () => el("div", { class: "table", tabindex: 0 }, el("table", {}, parts()))];
}

function cells(line) {
  return line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}
