// The open conversation, and the requests that write answers.

import { notify } from "./notices.js";
import { writePrompt } from "./prompt.js";
import { newId, tabValue } from "./store.js";

const SAVE_EVERY_MS = 1000;

/** Dispatches "change" whenever there is something new to show, and "answered" with words when a request ends. */
export class Chat extends EventTarget {
  /** An answer's progress while it is being written. */
  live = new WeakMap();
  #requests = new Map();
  #connection;
  #settings;

  constructor(library, connection, settings) {
    super();
    this.library = library;
    this.#connection = connection;
    this.#settings = settings;
    this.select(tabValue("conversation"));
    library.addEventListener("change", () => this.#changed());
    library.addEventListener("deleted", ({ detail }) => this.#leave(detail));
    connection.addEventListener("state", () => this.#changed());
    connection.addEventListener("status", () => this.isBusy() && this.#changed());
    addEventListener("pagehide", () => this.#requests.forEach((request) => this.#save(request)));
  }

  isBusy(conversation = this.current) {
    return this.#requests.has(conversation);
  }

  get canAsk() {
    const { state, model } = this.#connection;
    return state === "open" && model.tasks.includes("generate") && !this.isBusy();
  }

  /** Without an id, starts a new conversation. It is kept from the first letter of its draft on. */
  select(id) {
    this.current = this.library.get(id && !this.library.get(id).deleted ? id : newId());
    if (!this.isBusy()) this.library.loadPicks(this.current);
    tabValue("conversation", this.current.id);
    this.#changed();
  }

  /** A draft remembers the model that it was begun for. */
  setDraft(changes, conversation = this.current) {
    const model = conversation.draft.model ?? (conversation === this.current ? this.#connection.key : null);
    this.library.setDraft(conversation, { model, ...changes });
  }

  /** Why the chosen model cannot be sent these pictures, or "". */
  objection(pictures) {
    const isBlind = pictures.length > 0 && this.#connection.model?.vision === false;
    return isBlind ? "This model cannot see pictures. Remove them, or choose a model that can." : "";
  }

  /** The status of the model that an answer is waiting for, if it is known. */
  statusFor(live) {
    return this.#connection.subscriptions.statuses.get(live.model);
  }

  /** Asks at the end, or as a new version of the exchange `replaced`. `pictures` are ids. */
  ask(question, { pictures = [], replaced = null } = {}) {
    const conversation = this.current;
    const path = conversation.path();
    if (!this.canAsk || (replaced && !path.includes(replaced))) return;
    const earlier = replaced ? path.slice(0, path.indexOf(replaced)) : path;
    const previous = earlier.at(-1);
    const { system, options } = this.#settings.forRequest();
    const { model, adapter, key, limits } = this.#connection;
    const exchange = {
      id: newId(),
      after: previous ? conversation.after(previous) : "",
      saw: previous && conversation.answerText(previous).length,
      created: Math.max(Date.now(), conversation.updated + 1),
      model: adapter ?? model.name,
      question,
      pictures,
      answers: Array.from({ length: options.n }, () => ({ text: "", reasoning: "", finish_reason: null })),
    };
    const caps = { server: limits.max_tokens, settings: options.max_tokens, context: model.max_length };
    const request = { conversation, exchange, replaced, caps };
    for (const answer of exchange.answers) this.live.set(answer, { tokens: 0, model: model.name });
    this.#connection.subscriptions.watch(request, model.name);
    this.#requests.set(conversation, request);
    conversation.add(exchange);
    this.#save(request);
    conversation.pin(earlier);
    this.setDraft({ model: key });
    this.show(exchange);
    this.#send(request, earlier, system, { ...options, model: model.name, adapter });
  }

  stop(conversation = this.current) {
    const request = this.#requests.get(conversation);
    if (!request) return;
    this.#connection.cancel(request.id);
    this.#end(request);
  }

  /** Shows this version of an exchange, and what followed it. */
  show(exchange, conversation = this.current) {
    this.library.pick(conversation, conversation.placeOf(exchange), exchange.id);
  }

  /** Goes on from this answer. What followed another one stays with that. */
  choose(exchange, index, conversation = this.current) {
    this.library.pick(conversation, exchange.id, index);
  }

  async #send(request, earlier, system, options) {
    const { conversation, exchange } = request;
    const { model, limits } = this.#connection;
    const reader = { system, vision: model.vision, maxBytes: limits.max_body_bytes };
    const { messages, sent, error } = await writePrompt(conversation, earlier, exchange, reader).catch((error) => ({
      error,
    }));
    // It may have been stopped while its pictures loaded.
    if (this.#requests.get(conversation) !== request) return;
    if (error) return this.#end(request, error.message);
    request.sent = sent;
    const message = { type: "chat", messages, progress: true, truncate: true, ...options };
    request.id = this.#connection.request(message, (event) => this.#receive(request, event));
  }

  #receive(request, event) {
    const { exchange } = request;
    const answer = exchange.answers[event.index];
    const live = this.live.get(answer);
    if (event.type === "accepted" || event.dropped_messages) {
      // Whole turns are dropped, and each has two messages. A long answer may drop more.
      exchange.first_seen = request.sent[event.dropped_messages / 2].id;
    }
    if (event.type === "accepted") {
      for (const each of exchange.answers) this.live.get(each).accepted = true;
    } else if (event.type === "progress") {
      live.progress = event;
    } else if (event.type === "delta") {
      answer.text += event.text;
      answer.reasoning += event.reasoning;
      live.tokens += event.tokens.length;
      live.latest = { tokens: live.tokens, at: performance.now() };
      live.first ??= live.latest;
      const isWaiting = (each) => this.live.get(each)?.tokens === 0;
      if (!exchange.answers.some(isWaiting)) this.#connection.subscriptions.watch(request, null);
      if (performance.now() - request.savedAt > SAVE_EVERY_MS) this.#save(request);
    } else if (event.type === "finished") {
      Object.assign(answer, { finish_reason: event.finish_reason, usage: event.usage });
      if (event.finish_reason === "length") answer.cut_by = limitReached(event.usage, request.caps);
      this.live.delete(answer);
    } else if (event.type === "done" || event.type === "failed") {
      this.#end(request, event.message);
    }
    this.#changed();
  }

  #end(request, error) {
    const { conversation, exchange, replaced } = request;
    if (error) exchange.error = error;
    for (const answer of exchange.answers) {
      if (!error && !answer.finish_reason) {
        answer.finish_reason = "cancelled";
        answer.usage = { completion_tokens: this.live.get(answer).tokens };
      }
      this.live.delete(answer);
    }
    this.#connection.subscriptions.watch(request, null);
    this.#requests.delete(conversation);
    this.#save(request);
    if (error && replaced && !exchange.answers.some(({ text }) => text)) {
      this.show(replaced, conversation);
      notify(`That failed, so the earlier version is back. ${error}`);
    }
    this.dispatchEvent(new CustomEvent("answered", { detail: error ?? conversation.answerText(exchange) }));
    this.#changed();
  }

  #leave(conversation) {
    this.stop(conversation);
    if (conversation !== this.current) return;
    this.select();
    notify("This conversation was deleted in another tab.", () => this.restore(conversation));
  }

  restore(conversation) {
    if (this.library.setDeleted(conversation, false)) this.select(conversation.id);
  }

  #save(request) {
    request.savedAt = performance.now();
    this.library.save(request.conversation, request.exchange);
  }

  /** The model follows the open conversation: its draft's, or else that of its newest exchange, if the server has it. */
  #followModel() {
    const { state, choices, key } = this.#connection;
    if (state !== "open") return;
    const { draft } = this.current;
    const choice =
      choices.find((each) => each.key === draft.model) ??
      choices.find(({ model, adapter }) => (adapter ?? model.name) === this.current.newest?.model);
    if (choice && choice.key !== key) this.#connection.choose(choice.key);
  }

  #changed() {
    this.#followModel();
    this.dispatchEvent(new Event("change"));
  }
}

/** Which of the caps ended an answer. None did if, say, a hook on the server set a lower one. */
function limitReached({ prompt_tokens: prompt, completion_tokens: written }, { server, settings, context }) {
  if (written === server) return "server";
  if (written === settings) return "settings";
  return prompt + written >= context ? "context" : undefined;
}
