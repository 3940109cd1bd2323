// Puts the page together.

import { showAttachments } from "./attachments.js";
import { Board } from "./board.js";
import { Chat } from "./chat.js";
import { showComposer } from "./composer.js";
import { Connection } from "./connection.js";
import { byId, ignoreSecondClicks } from "./dom.js";
import { Library } from "./library.js";
import { migrateDraft } from "./migration.js";
import { showModels } from "./models.js";
import { announce } from "./notices.js";
import { arrangePanes, isChatShown, showChat } from "./panes.js";
import { Settings } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { tabValue } from "./store.js";
import { showTranscript } from "./transcript.js";

const connection = new Connection();
const settings = new Settings();
const chat = new Chat(new Library(), connection, settings);
let apiKey = tabValue("key");

function askForKey() {
  byId("key-error").hidden = !apiKey;
  byId("key").value = "";
  byId("unlock").showModal();
}

connection.addEventListener("state", () => {
  if (connection.state === "locked") askForKey();
  if (connection.state === "open") settings.showDefaults(connection);
});
byId("unlock").addEventListener("close", () => {
  apiKey = tabValue("key", byId("key").value.trim()) || null;
  connection.open(apiKey);
});
chat.addEventListener("answered", ({ detail }) => announce(detail));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || document.querySelector("dialog[open]")) return;
  if (isChatShown()) chat.stop();
  showChat();
});

ignoreSecondClicks();
arrangePanes();
showModels(chat, connection);
showSidebar(chat, showChat);
showTranscript(chat, connection);
showComposer(chat, connection);
showAttachments(chat, connection);
new Board(connection);
migrateDraft(chat.library, chat.current);
connection.open(apiKey || null);
