// What the model is sent, and what the transcript has to say where that differs from what it shows.

import { plural } from "./dom.js";
import { loadPicture } from "./pictures.js";

// For the request's other fields.
const SPARE_BYTES = 1024;

// An empty answer teaches the model to give more of them, and a refused question would get later ones refused too.
const isSent = (conversation, exchange) => conversation.answerText(exchange).trim() !== "";
const bytesOf = (value) => new Blob([JSON.stringify(value)]).size;

/** Returns the messages, and the exchanges that they hold. The oldest give way if the request would be too large. */
export async function writePrompt(conversation, earlier, exchange, { system, vision, maxBytes }) {
  const answered = earlier.filter((each) => isSent(conversation, each));
  const turns = await Promise.all([
    ...answered.map(async (each) => {
      const answer = { role: "assistant", content: conversation.answerText(each) };
      return [await userMessage(each, vision), answer];
    }),
    userMessage(exchange, vision),
  ]);
  if (!turns.at(-1).content) throw new Error("Nothing was sent: the message has no text, and its pictures are lost.");
  const lead = system ? [{ role: "system", content: system }] : [];
  const sizes = turns.map(bytesOf);
  let excess = sizes.reduce((sum, size) => sum + size, bytesOf(lead) + SPARE_BYTES - maxBytes);
  let first = 0;
  while (excess > 0 && first < answered.length) excess -= sizes[first++];
  if (excess > 0) throw new RangeError(`The message is too large: this server takes ${plural(maxBytes, "byte")}.`);
  return { messages: [...lead, ...turns.slice(first).flat()], sent: [...answered.slice(first), exchange] };
}

async function userMessage({ question, pictures }, vision) {
  const urls = vision ? (await Promise.all(pictures.map(loadPicture))).filter(Boolean) : [];
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

/** For each exchange of a path: whether the model sees it, a `cut` to show above it, and a `note` for below. */
export function describeSight(conversation, path, { vision, isLive }) {
  const isInPrompts = (exchange) => isLive(exchange) || isSent(conversation, exchange);
  const firstSeen = path.findLast((exchange) => exchange.first_seen && isInPrompts(exchange))?.first_seen;
  const first = path.findIndex(({ id }) => id === firstSeen);
  const dropped = path.slice(0, Math.max(0, first)).some((exchange) => isSent(conversation, exchange));
  return path.map((exchange, at) => {
    const sent = isInPrompts(exchange);
    const early = at > 0 && exchange.saw < conversation.answerText(path[at - 1]).length;
    const notes = [
      !sent && "The model does not see this message in later turns, because it has no answer.",
      sent &&
        vision === false &&
        exchange.pictures.length &&
        "This model cannot see pictures, so it gets only the text.",
      early && "This was asked before the answer above was finished, so the model had not seen all of that.",
    ];
    return {
      seen: sent && at >= first,
      cut: dropped && at === first ? "The model no longer sees the messages above: they did not fit." : "",
      note: notes.filter(Boolean).join(" "),
    };
  });
}
