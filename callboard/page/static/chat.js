// The conversations, and the requests that write their answers. Nothing here touches the page.

import * as store from "./store.js";

/** Dispatches "change" whenever there is something new to show, and "answered" when a request ends. */
export class Chat extends EventTarget {
  conversations = new Map();
  /** An answer's progress while it is being written. */
  live = new WeakMap();
  #requests = new Map();
  #connection;
  #settings;

  constructor(connection, settings) {
    super();
    this.#connection = connection;
    this.#settings = settings;
    const { conversations, unreadable } = store.loadConversations();
    for (const conversation of conversations) this.conversations.set(conversation.id, conversation);
    this.unreadable = unreadable;
    this.select(store.tabValue("conversation"));
    store.watchOtherTabs((id, conversation) => this.#adopt(id, conversation));
    addEventListener("pagehide", () => [...this.#requests.keys()].forEach((each) => this.#save(each)));
  }

  isBusy(conversation = this.current) {
    return this.#requests.has(conversation);
  }

  get canAsk() {
    const { state, model } = this.#connection;
    return state === "open" && model.tasks.includes("generate") && !this.isBusy();
  }

  /** Without a known id, starts a new conversation. It is kept from its first question on. */
  select(id) {
    this.current = this.conversations.get(id) ?? { id: newId(), exchanges: [] };
    store.tabValue("conversation", this.current.id);
    this.#changed();
  }

  /** Asks at the end, or at `position` in place of that exchange and all later ones. */
  ask(question, position = this.current.exchanges.length) {
    if (!this.canAsk) return;
    const conversation = this.current;
    const { system, options } = this.#settings.forRequest();
    const answers = Array.from({ length: options.n }, () => ({ text: "", reasoning: "", finish_reason: null }));
    const exchange = { question, answers, chosen: 0 };
    const earlier = conversation.exchanges.slice(0, position);
    const messages = [...toMessages(system, earlier), { role: "user", content: question }];
    for (const answer of answers) this.live.set(answer, { tokens: 0 });
    const onEvent = (event) => this.#receive(conversation, exchange, event);
    const id = this.#connection.request({ type: "chat", messages, progress: true, ...options }, onEvent);
    this.#requests.set(conversation, id);
    this.keep(Object.assign(conversation, { exchanges: [...earlier, exchange], updated: Date.now() }));
  }

  stop(conversation = this.current) {
    if (this.isBusy(conversation)) this.#connection.send({ type: "cancel", id: this.#requests.get(conversation) });
  }

  choose(exchange, index) {
    exchange.chosen = index;
    this.keep(this.current);
  }

  keep(conversation) {
    this.conversations.set(conversation.id, conversation);
    this.#save(conversation);
    this.#changed();
  }

  remove(conversation) {
    this.stop(conversation);
    this.conversations.delete(conversation.id);
    store.removeConversation(conversation.id);
    if (conversation === this.current) this.select();
    else this.#changed();
  }

  #receive(conversation, exchange, event) {
    const answer = exchange.answers[event.index];
    const live = this.live.get(answer);
    if (event.type === "progress") {
      live.progress = event;
    } else if (event.type === "delta") {
      answer.text += event.text;
      answer.reasoning += event.reasoning;
      live.tokens += event.tokens.length;
      live.latest = { tokens: live.tokens, at: performance.now() };
      live.first ??= live.latest;
    } else if (event.type === "finished") {
      Object.assign(answer, { finish_reason: event.finish_reason, usage: event.usage });
      this.live.delete(answer);
    } else if (event.type === "done" || event.type === "failed") {
      this.#end(conversation, exchange, event.message);
    }
    this.#changed();
  }

  #end(conversation, exchange, error) {
    if (error) exchange.error = error;
    for (const answer of exchange.answers) this.live.delete(answer);
    this.#requests.delete(conversation);
    this.#save(conversation);
    this.dispatchEvent(new CustomEvent("answered", { detail: exchange }));
  }

  #adopt(id, conversation) {
    if (this.#requests.has(this.conversations.get(id))) return;
    if (conversation) this.conversations.set(id, conversation);
    else this.conversations.delete(id);
    if (id === this.current.id) this.select(id);
    else this.#changed();
  }

  #save(conversation) {
    // A conversation can be deleted while its last events are still on their way.
    if (this.conversations.has(conversation.id)) store.saveConversation(conversation);
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

function toMessages(system, exchanges) {
  // A refused question, such as one too long for the model, would get every later one refused too.
  const turns = exchanges
    .filter(({ error, answers, chosen }) => !error || answers[chosen].text)
    .flatMap(({ question, answers, chosen }) => [
      { role: "user", content: question },
      { role: "assistant", content: answers[chosen].text },
    ]);
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

function newId() {
  // `crypto.randomUUID` needs HTTPS.
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (number) => number.toString(36)).join("");
}
