// A markdown-it plugin that shows LaTeX as it was written. Markdown would eat its backslashes and underscores.

const CLOSERS = new Map([
  ["\\[", "\\]"],
  ["\\(", "\\)"],
  ["$$", "$$"],
]);
const MAX_INLINE_LENGTH = 2000;
// What tells a formula from brackets that are only escaped, as in \[1\].
const MATHEMATICAL = /^\s|[\\^_=+]/;

export function formulas(parser) {
  parser.inline.ruler.before("escape", "formula", withinLine);
  parser.block.ruler.before("fence", "formula", onItsOwnLines, { alt: ["paragraph"] });
}

function withinLine(state, silent) {
  const closer = CLOSERS.get(state.src.slice(state.pos, state.pos + 2));
  if (!closer) return false;
  const ahead = state.src.slice(state.pos, Math.min(state.posMax, state.pos + MAX_INLINE_LENGTH));
  const end = ahead.indexOf(closer, 2);
  if (end < 0 || !(closer === "\\)" || MATHEMATICAL.test(ahead.slice(2, end)))) return false;
  if (!silent) state.push("code_inline", "code", 0).content = ahead.slice(0, end + 2);
  state.pos += end + 2;
  return true;
}

/** Like a fence, it runs to the end of its container while its closer has not arrived. */
function onItsOwnLines(state, first, limit, silent) {
  const line = (number) => state.src.slice(state.bMarks[number] + state.tShift[number], state.eMarks[number]).trim();
  const closer = CLOSERS.get(line(first));
  if (!closer) return false;
  // It may not interrupt a paragraph in which it closes a formula.
  if (silent) return closer !== "$$" || state.getLines(state.line, first, 0, false).split("$$").length % 2 === 1;
  let end = first + 1;
  while (end < limit && (state.isEmpty(end) || state.sCount[end] >= state.blkIndent)) {
    if (line(end++).includes(closer)) break;
  }
  const content = state.getLines(first, end, state.blkIndent, false);
  Object.assign(state.push("fence", "code", 0), { info: "latex", content });
  state.line = end;
  return true;
}
