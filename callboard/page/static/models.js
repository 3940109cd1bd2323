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

export function showModels(chat, connection) {
  const picker = byId("model");
  picker.addEventListener("change", () => chat.setDraft({ model: picker.value }));
  connection.addEventListener("state", () => {
    const { state, reason, model, models, key, choices } = connection;
    picker.hidden = state !== "open" || choices.length < 2;
    const words = {
      open: picker.hidden && model ? shortName(model, models) : "",
      lost: "Reconnecting…",
      locked: "Needs an API key",
      refused: reason,
    };
    byId("connection").dataset.state = state;
    byId("connection").textContent = words[state];
    byId("server").title = model?.name ?? "";
    if (state !== "open") return;
    const label = ({ model, adapter }) =>
      adapter ? `${adapter} (adapter of ${shortName(model, models)})` : shortName(model, models);
    picker.replaceChildren(...choices.map((choice) => el("option", { value: choice.key }, label(choice))));
    picker.value = key;
    const chats = model.tasks.includes("generate");
    byId("composer").hidden = !chats;
    byId("guide").hidden = chats;
    const uses = model.tasks.filter((task) => task in USES);
    byId("guide").replaceChildren(...uses.flatMap((task) => describeUse(USES[task], connection)));
  });
}

/** Without its owner, unless that is what tells it from another: a narrow list shows only a name's beginning. */
function shortName({ name }, models) {
  const last = (each) => each.split("/").at(-1);
  return models.filter((each) => last(each.name) === last(name)).length > 1 ? name : last(name);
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
