// Which model the page talks to, and what to do with one that does not chat.

import { byId, el } from "./dom.js";
import { codeBlock } from "./markdown.js";

const USES = {
  embed: {
    does: "This model turns text into vectors.",
    route: "v1/embeddings",
    body: { input: ["The curtain rises at eight."] },
  },
  rerank: {
    does: "This model scores documents against a query.",
    route: "v1/rerank",
    body: { query: "When does it start?", documents: ["The curtain rises at eight.", "The bar is upstairs."] },
  },
};

export function showModels(connection) {
  const picker = byId("model");
  picker.addEventListener("change", () => connection.choose(picker.value));
  connection.addEventListener("state", () => {
    const { state, reason, model, adapter, choices } = connection;
    picker.hidden = state !== "open" || choices.length < 2;
    const words = {
      open: picker.hidden ? model?.name : "",
      lost: "Reconnecting…",
      locked: "Needs an API key",
      refused: reason,
    };
    byId("connection").dataset.state = state;
    byId("connection").textContent = words[state];
    if (state !== "open") return;
    const label = (choice) =>
      choice.adapter ? `${choice.adapter} (adapter of ${choice.model.name})` : choice.model.name;
    picker.replaceChildren(...choices.map((choice) => el("option", { value: choice.key }, label(choice))));
    picker.selectedIndex = choices.findIndex((choice) => choice.model === model && choice.adapter === adapter);
    const chats = model.tasks.includes("generate");
    byId("composer").hidden = !chats;
    byId("guide").hidden = chats;
    const uses = model.tasks.filter((task) => task in USES);
    byId("guide").replaceChildren(...uses.flatMap((task) => describeUse(USES[task], connection)));
  });
}

function describeUse({ does, route, body }, { model, hasKey }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const command = [
    `curl ${quoted(new URL(`../${route}`, import.meta.url).href)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    `-d ${quoted(JSON.stringify({ model: model.name, ...body }, null, 2))}`,
  ];
  return [
    el("h2", {}, does),
    el("p", {}, "It does not chat. Send it a request like this one, and watch its work on the board."),
    codeBlock(command.join(" \\\n  "), "sh", "Copy request"),
  ];
}
