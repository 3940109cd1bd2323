// What the page has subscribed to. The server keeps one subscription for each model, which the board and the chat share.

export class Subscriptions {
  /** The latest status of each model that is watched, by its name. */
  statuses = new Map();
  #wishes = new Map();
  /** For each model that is watched, whether its steps are too. */
  #inForce = new Map();
  #send;

  constructor(send) {
    this.#send = send;
  }

  /** Replaces the owner's wish. Without a `model`, it has none. */
  watch(owner, model = null, { steps = false } = {}) {
    if (model === null) this.#wishes.delete(owner);
    else this.#wishes.set(owner, { model, steps });
    const wanted = new Map();
    for (const wish of this.#wishes.values()) wanted.set(wish.model, wish.steps || Boolean(wanted.get(wish.model)));
    for (const name of new Set([...this.#inForce.keys(), ...wanted.keys()])) {
      if (wanted.get(name) === this.#inForce.get(name)) continue;
      this.#send({ type: "subscribe", model: name, status: wanted.has(name), steps: Boolean(wanted.get(name)) });
      if (!wanted.has(name)) this.statuses.delete(name);
    }
    this.#inForce = wanted;
  }

  note(status) {
    if (this.#inForce.has(status.model)) this.statuses.set(status.model, status);
  }
}
