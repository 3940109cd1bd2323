// One answer: its reasoning, its text, and a line that says how it is going.

import { copyButton, count, el, plural, setText } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { notify } from "./notices.js";

const ENDINGS = { cancelled: "Stopped", length: "Cut off at a token limit", timeout: "Timed out", error: "Failed" };
const CUTS = {
  settings: "Cut off by Max tokens in Settings",
  server: "Cut off at the server's token limit",
  context: "Cut off because the context is full",
};

/** Returns the element, and a function that brings it up to date. */
export function answerView(chat, conversation, exchange, index) {
  const thoughts = el("div", { class: "markdown" });
  const reasoning = el("details", { class: "reasoning" }, [el("summary", {}, "Reasoning"), thoughts]);
  const text = el("div", { class: "markdown text", dir: "auto" });
  const progress = el("progress", { "aria-label": "Reading the prompt" });
  const figures = el("span", { class: "figures" });
  const copy = copyButton("Copy answer", () => exchange.answers[index].text);
  const choose = el("button", { type: "button", class: "choose", click: use });
  const name = el("span");
  const header = exchange.answers.length > 1 ? [el("header", {}, [name, choose])] : [];
  const footer = el("footer", {}, [copy, progress, figures]);
  const element = el("article", { class: "answer" }, [...header, reasoning, text, footer]);
  const shown = {};

  function use() {
    const before = conversation.chosen(exchange);
    const later = conversation.countLater(exchange);
    if (later && before !== index) {
      notify(`Answer ${before + 1} keeps its ${plural(later, "later question")}.`, () =>
        chat.choose(exchange, before, conversation),
      );
    }
    chat.choose(exchange, index);
  }

  function update({ named }) {
    const answer = exchange.answers[index];
    const live = chat.live.get(answer);
    const chosen = conversation.chosen(exchange) === index;
    const later = chosen ? 0 : conversation.countLater(exchange, index);
    setText(name, join(`Answer ${index + 1}`, later && plural(later, "later question")));
    for (const [field, container] of [
      ["reasoning", thoughts],
      ["text", text],
    ]) {
      if (shown[field] !== answer[field]) renderMarkdown(container, String((shown[field] = answer[field]) ?? ""));
    }
    element.setAttribute("aria-busy", Boolean(live));
    element.classList.toggle("chosen", chosen);
    choose.setAttribute("aria-pressed", chosen);
    setText(choose, chosen ? "In use" : "Use this");
    reasoning.hidden = !answer.reasoning;
    copy.hidden = Boolean(live) || !answer.text;
    progress.hidden = !live || live.tokens > 0;
    if (live?.progress) progress.value = live.progress.processed / live.progress.total;
    const state = live ? describeLive(live, chat.statusFor(live)) : describeEnded(answer, exchange.error);
    setText(figures, join(state, named && exchange.model));
  }
  return { element, update };
}

function describeWait(accepted, status) {
  if (status && status.model_state !== "loaded") return "Loading the model";
  if (!accepted) return "Waiting for the server";
  return status?.queue ? "Waiting for a slot" : "Reading the prompt";
}

function describeLive({ accepted, tokens, progress, first, latest }, status) {
  if (tokens) return join(plural(tokens, "token"), speed(tokens - first.tokens, (latest.at - first.at) / 1000));
  if (!progress) return describeWait(accepted, status);
  const { processed, total, cached } = progress;
  return join(`Reading ${count(processed)} of ${plural(total, "token")}`, cached && `${count(cached)} cached`);
}

function describeEnded({ finish_reason: reason, cut_by: limit, usage }, error) {
  if (!reason) return error ? "" : "Unfinished";
  const tokens = usage?.completion_tokens;
  return join(
    CUTS[limit] ?? ENDINGS[reason],
    tokens && plural(tokens, "token"),
    // The first token comes out of the prompt's time.
    tokens && speed(tokens - 1, usage.generation_seconds),
    usage?.cached_tokens && `prompt ${Math.floor((100 * usage.cached_tokens) / usage.prompt_tokens)}% cached`,
  );
}

const speed = (tokens, seconds) => tokens > 0 && seconds > 0 && `${(tokens / seconds).toFixed(1)} tokens/s`;
const join = (...parts) => parts.filter(Boolean).join(" · ");
