// Puts the page together.

import { Board } from "./board.js";
import { Chat } from "./chat.js";
import { showComposer } from "./composer.js";
import { Connection } from "./connection.js";
import { byId } from "./dom.js";
import { announce } from "./notices.js";
import { arrangePanes, showChat } from "./panes.js";
import { Settings } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { tabValue } from "./store.js";
import { showTranscript } from "./transcript.js";

const connection = new Connection();
const settings = new Settings();
const chat = new Chat(connection, settings);
let apiKey = tabValue("key");

function showState() {
  const { state, reason, model } = connection;
  const words = { open: model?.name, lost: "Reconnecting…", locked: "Needs an API key", refused: reason };
  byId("connection").dataset.state = state;
  byId("connection").textContent = words[state];
  if (state === "locked") askForKey();
  if (state !== "open") return;
  settings.showDefaults(model);
  const chats = model.tasks.includes("generate");
  byId("message").disabled = byId("suggestions").hidden = !chats;
  byId("message").placeholder = chats ? "Write a message" : "This model does not chat. The board shows its work.";
}

function askForKey() {
  byId("key-error").hidden = !apiKey;
  byId("key").value = "";
  byId("unlock").showModal();
}

connection.addEventListener("state", showState);
byId("unlock").addEventListener("close", () => {
  apiKey = tabValue("key", byId("key").value.trim()) || null;
  connection.open(apiKey);
});
chat.addEventListener("answered", ({ detail: { error, answers, chosen } }) => announce(error ?? answers[chosen].text));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || document.querySelector("dialog[open]")) return;
  if (!byId("chat").hidden) chat.stop();
  showChat();
});

arrangePanes();
showSidebar(chat, showChat);
showTranscript(chat, connection);
showComposer(chat, connection);
new Board(connection);
connection.open(apiKey || null);
