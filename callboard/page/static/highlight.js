// Colours what most programming languages have in common: comments, strings, numbers and keywords.

import { el } from "./dom.js";

const HASH_COMMENTS = new Set("python py sh bash shell zsh ruby rb r perl yaml yml toml".split(" "));
const SLASH_COMMENTS = new Set(
  "javascript js jsx typescript ts tsx json c cpp c++ csharp cs java kotlin go rust rs swift php".split(" "),
);
const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default do done elif else enum esac except export
  extends false False fi finally fn for from func function if impl import in interface is lambda let match mut new
  None not null or pass private pub public raise return static struct switch then throw true True try use var void
  while with yield`.split(/\s+/),
);
// A string may lack its closing quote: that keeps the scan linear, and suits text that is still arriving.
const COMMON = /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)|(?<number>\d[\w.]*)|\w+/;
const WITH_HASH = new RegExp(`(?<comment>#.*)|${COMMON.source}`, "g");
const WITH_SLASH = new RegExp(`(?<comment>//.*|/\\*[^]*?(?:\\*/|$))|${COMMON.source}`, "g");

/** Returns nodes and strings. Code in an unknown language stays plain. */
export function highlight(code, language) {
  const pattern = HASH_COMMENTS.has(language) ? WITH_HASH : SLASH_COMMENTS.has(language) ? WITH_SLASH : null;
  const nodes = [];
  let position = 0;
  for (const match of pattern ? code.matchAll(pattern) : []) {
    const kind = KEYWORDS.has(match[0]) ? "keyword" : Object.keys(match.groups).find((name) => match.groups[name]);
    if (!kind) continue;
    nodes.push(code.slice(position, match.index), el("span", { class: kind }, match[0]));
    position = match.index + match[0].length;
  }
  return [...nodes, code.slice(position)];
}
