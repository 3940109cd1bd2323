// A frontend in plain Node.js. It asks several questions at once on one connection.
//
//   callboard serve --protocol-port 8081
//   node examples/node_frontend.mjs tcp://127.0.0.1:8081 "Name a colour." "Name a fruit."
//
// The address may also be unix:PATH. A key is taken from CALLBOARD_API_KEY. Ctrl-C stops the answers.

import { connect } from "node:net";

const [address, ...questions] = process.argv.slice(2);
if (!/^(unix:|tcp:\/\/)./.test(address) || questions.length === 0) {
  console.error("usage: node node_frontend.mjs tcp://HOST:PORT|unix:PATH QUESTION...");
  process.exit(2);
}

function dial() {
  if (address.startsWith("unix:")) return connect(address.slice("unix:".length));
  const { hostname, port } = new URL(address);
  return connect(Number(port), hostname.replace(/[[\]]/g, ""));
}

// Not node:readline, which also ends a line at U+2028, and a model may write one.
async function* events(socket) {
  let rest = "";
  for await (const chunk of socket.setEncoding("utf8")) {
    const lines = (rest + chunk).split("\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

const socket = dial();
const send = (message) => socket.write(JSON.stringify(message) + "\n");
const answers = new Map(questions.map((question, i) => [`q${i}`, { question, unshown: "", ended: false }]));

// All answers are written at once. The first one streams, and each of the others waits for its turn.
function show() {
  for (const [id, answer] of answers) {
    process.stdout.write(answer.unshown);
    answer.unshown = "";
    if (!answer.ended) return;
    answers.delete(id);
  }
}

function ask() {
  for (const [id, answer] of answers) {
    answer.unshown = `> ${answer.question}\n`;
    send({ type: "chat", id, messages: [{ role: "user", content: answer.question }], max_tokens: 64, temperature: 0 });
  }
  process.once("SIGINT", () => answers.forEach((_, id) => send({ type: "cancel", id })));
}

function handle(event) {
  const answer = answers.get(event.id);
  switch (event.type) {
    case "welcome":
      return ask();
    case "delta":
      answer.unshown += event.text;
      return;
    case "finished":
      answer.unshown += `\n[${event.finish_reason}, ${event.usage.completion_tokens} tokens]\n`;
      return;
    case "failed":
      if (!answer) throw new Error(`${event.code}: ${event.message}`);
      answer.unshown += `[${event.code}: ${event.message}]\n`;
      process.exitCode = 1;
    // Falls through: `failed` is a last event too.
    case "done":
      answer.ended = true;
  }
}

try {
  send({ type: "hello", version: 1, api_key: process.env.CALLBOARD_API_KEY });
  for await (const event of events(socket)) {
    handle(event);
    show();
    if (answers.size === 0) break;
  }
  if (answers.size > 0) throw new Error("the server closed the connection");
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
