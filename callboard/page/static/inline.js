// Markdown within a line: emphasis, code and links. Every pattern is bounded, so time is linear in the text.

import { el } from "./dom.js";

const SAFE_SCHEMES = new Set(["http:", "https:", "mailto:"]);
const EMPHASIS = { "*": "em", _: "em", "**": "strong", __: "strong", "~~": "del" };
const MAX_OPEN_MARKS = 8;
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()[\]]|\([^\s()]{0,100}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>`()[\]]{0,2000}[\w/=#])/,
    /(?<marks>\*+|_+|~~)/,
    /\n/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** Returns nodes and strings. */
export function renderInline(text, inLink = false) {
  const tokens = new RegExp(TOKEN);
  const open = [{ mark: "", nodes: [] }];
  const add = (node) => open.at(-1).nodes.push(node);
  const unclosedTicks = new Set();
  let position = 0;
  for (let match; (match = tokens.exec(text)); position = tokens.lastIndex) {
    const { escaped, ticks, label, target, address, marks } = match.groups;
    add(text.slice(position, match.index));
    if (escaped) add(escaped);
    else if (ticks) add(codeSpan(text, ticks, tokens, unclosedTicks));
    else if (marks) emphasise(open, marks, text[match.index - 1] ?? " ", text[tokens.lastIndex] ?? " ");
    else if (match[0] === "\n") add(el("br"));
    else if (inLink) add(match[0]);
    // An image is a link too: loading it would tell a stranger's server what the model wrote.
    else add(link(target ?? address, label ? renderInline(label, true) : (target ?? address)) ?? match[0]);
  }
  add(text.slice(position));
  while (open.length > 1) abandon(open);
  return joinStrings(open[0].nodes);
}

function codeSpan(text, ticks, tokens, unclosed) {
  const start = tokens.lastIndex;
  const end = unclosed.has(ticks) ? -1 : text.indexOf(ticks, start);
  if (end < 0) {
    unclosed.add(ticks);
    return ticks;
  }
  tokens.lastIndex = end + ticks.length;
  return el("code", {}, text.slice(start, end));
}

function link(target, children) {
  let url;
  try {
    url = new URL(target);
  } catch {
    return null;
  }
  if (!SAFE_SCHEMES.has(url.protocol)) return null;
  return el("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function emphasise(open, marks, before, after) {
  const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
  // Inside a word, one mark is far more often a name or a product: snake_case, 2*3*4.
  const literal = marks.length > 3 || (isWord(before) && isWord(after) && marks !== "**");
  let rest = marks;
  while (!literal && /\S/.test(before)) {
    const depth = open.findLastIndex(({ mark }) => mark && (rest === mark || (rest.length === 3 && rest.startsWith(mark))));
    if (depth < 0) break;
    while (open.length > depth + 1) abandon(open);
    const { mark, nodes } = open.pop();
    open.at(-1).nodes.push(el(EMPHASIS[mark], {}, joinStrings(nodes)));
    rest = rest.slice(mark.length);
  }
  while (!literal && rest && /\S/.test(after) && open.length <= MAX_OPEN_MARKS) {
    open.push({ mark: rest.slice(0, 2), nodes: [] });
    rest = rest.slice(2);
  }
  open.at(-1).nodes.push(rest);
}

/** A mark that was never closed is plain text. */
function abandon(open) {
  const { mark, nodes } = open.pop();
  for (const node of [mark, ...nodes]) open.at(-1).nodes.push(node);
}

function joinStrings(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node) joined.push(node);
  }
  return joined;
}
