// The message protocol over a WebSocket that comes back by itself.

import { tabValue } from "./store.js";
import { Subscriptions } from "./subscriptions.js";

const PROTOCOL_VERSION = 1;
const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 5000;

/** Dispatches "state", also when another model is chosen, and the broadcasts "status" and "step". */
export class Connection extends EventTarget {
  /** "connecting", "open", "lost", "locked" (it needs a key) or "refused" (see `reason`). */
  state = "connecting";
  reason = "";
  models = [];
  /** Every model, alone and with each of its adapters. */
  choices = [];
  model = null;
  adapter = null;
  /** Of the choice in force. */
  key = null;
  /** Those of the chosen model. */
  limits = null;
  hasKey = false;
  subscriptions = new Subscriptions((message) => this.send(message));
  #socket = null;
  #requests = new Map();
  #serial = 0;
  #retryMs = FIRST_RETRY_MS;

  open(apiKey) {
    this.hasKey = Boolean(apiKey);
    const url = new URL("../ws", import.meta.url);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url));
    socket.onopen = () => this.send({ type: "hello", version: PROTOCOL_VERSION, api_key: apiKey });
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onclose = () => this.#reconnect(apiKey);
  }

  /** Takes the `key` of one of the choices. */
  choose(key) {
    Object.assign(this, this.choices.find((choice) => choice.key === key));
    tabValue("model", key);
    this.#enter("open");
  }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  /** `onEvent` gets the request's events, the last of which is always "done" or "failed". Returns its id. */
  request(message, onEvent) {
    const id = `page-${++this.#serial}`;
    this.#requests.set(id, { onEvent, accepted: false });
    if (this.state === "open") this.send({ ...message, id });
    else queueMicrotask(() => this.#lose(id));
    return id;
  }

  /** The request gets no more events, so nothing waits for the server to agree. */
  cancel(id) {
    if (this.#requests.delete(id)) this.send({ type: "cancel", id });
  }

  #receive(event) {
    if (event.type === "welcome") {
      this.#welcome(event);
    } else if (event.type === "status" || event.type === "step") {
      if (event.type === "status") this.subscriptions.note(event);
      this.#dispatch(event.type, event);
    } else if (event.type === "failed" && event.id === null) {
      this.#complain(event);
    } else {
      this.#deliver(event);
    }
  }

  #welcome({ model: usual, models, limits, model_limits: own }) {
    this.models = models;
    this.choices = models.flatMap((model) =>
      [null, ...model.adapters].map((adapter) => ({
        model,
        adapter,
        key: JSON.stringify([model.name, adapter]),
        limits: Object.hasOwn(own, model.name) ? own[model.name] : limits,
      })),
    );
    const last = this.choices.find(({ key }) => key === tabValue("model"));
    Object.assign(this, last ?? this.choices.find(({ model }) => model.name === usual.name));
    this.#retryMs = FIRST_RETRY_MS;
    this.#enter("open");
  }

  #lose(id) {
    this.#deliver({ type: "failed", id, code: "unavailable", message: "The connection was lost." });
  }

  #deliver(event) {
    const request = this.#requests.get(event.id);
    if (!request) return;
    if (event.type === "accepted") request.accepted = true;
    if (event.type === "done" || event.type === "failed") this.#requests.delete(event.id);
    request.onEvent(event);
  }

  #complain(failure) {
    if (this.state === "open") {
      // The server could not read a message, so it cannot say which. No request may be left waiting for ever.
      for (const [id, request] of this.#requests) {
        if (request.accepted) continue;
        this.send({ type: "cancel", id });
        this.#deliver({ ...failure, id });
      }
    } else if (failure.code === "unauthorized" || failure.code === "unsupported") {
      this.#socket.onclose = null;
      this.#socket.close();
      this.#enter(failure.code === "unauthorized" ? "locked" : "refused", failure.message);
    }
  }

  #reconnect(apiKey) {
    this.subscriptions = new Subscriptions((message) => this.send(message));
    this.#enter("lost");
    for (const id of this.#requests.keys()) this.#lose(id);
    setTimeout(() => this.open(apiKey), this.#retryMs);
    this.#retryMs = Math.min(LAST_RETRY_MS, this.#retryMs * 2);
  }

  #enter(state, reason = "") {
    this.state = state;
    this.reason = reason;
    this.#dispatch("state");
  }

  #dispatch(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
