// A conversation is a tree of exchanges that only grows. An edit or a second try stands beside what it replaces.

/** Where an exchange can stand: after one answer of another. The first ones stand at "". */
const placeAfter = (exchange, index) => `${exchange.id}.${index}`;

export const emptyDraft = () => ({ text: "", pictures: [], model: null, updated: 0 });

export class Conversation {
  exchanges = new Map();
  /** What this tab shows: for a place, an exchange's id, and for an exchange's id, the index of an answer. */
  picks = {};
  /** The next message, and the key of the model that it goes to. */
  draft = emptyDraft();
  /** How many files are still being read for the draft. */
  attaching = 0;
  deleted = false;
  updated = 0;
  #places = null;

  constructor(id) {
    this.id = id;
  }

  /** A known exchange is updated in place, so that its view lasts. */
  add(exchange) {
    this.exchanges.set(exchange.id, Object.assign(this.exchanges.get(exchange.id) ?? exchange, exchange));
    this.updated = Math.max(this.updated, exchange.created || 0);
    this.#places = null;
  }

  /** Format 1 kept a whole conversation in one record, as a list. */
  addList({ exchanges, updated }) {
    exchanges.forEach((exchange, at) => {
      const after = at ? placeAfter({ id: at - 1 }, exchanges[at - 1].chosen) : "";
      this.add({ ...exchange, id: String(at), after, created: updated, pictures: [] });
    });
  }

  get isEmpty() {
    return !this.exchanges.size && !this.draft.text && !this.draft.pictures.length;
  }

  get title() {
    const first = this.shownAt("");
    if (first) return first.question.trim() || "A picture";
    return `Draft: ${this.draft.text.trim() || (this.draft.pictures.length ? "a picture" : "")}`;
  }

  /** The ids of all that its exchanges and its draft have. */
  get pictures() {
    return [...this.exchanges.values(), this.draft].flatMap(({ pictures }) => pictures);
  }

  get newest() {
    return [...this.exchanges.values()].findLast(({ created }) => created === this.updated);
  }

  /** The versions at a place, oldest first. */
  at(place) {
    const oldestFirst = () => [...this.exchanges.values()].sort((a, b) => a.created - b.created);
    this.#places ??= Map.groupBy(oldestFirst(), (exchange) => this.placeOf(exchange));
    return this.#places.get(place) ?? [];
  }

  placeOf({ after }) {
    // It stays within reach even if the one before it could not be saved.
    return this.exchanges.has(after.split(".")[0]) ? after : "";
  }

  chosen(exchange) {
    const index = this.picks[exchange.id] ?? exchange.chosen;
    return exchange.answers[index] ? index : 0;
  }

  answerText(exchange) {
    return exchange.answers[this.chosen(exchange)].text;
  }

  shownAt(place) {
    const versions = this.at(place);
    // The oldest by default, so that what another tab adds never replaces what is being read here.
    return versions.find(({ id }) => id === this.picks[place]) ?? versions[0];
  }

  /** The exchanges that are shown, from a place on. */
  path(place = "") {
    const path = [];
    for (let exchange; (exchange = this.shownAt(place)); place = this.after(exchange)) path.push(exchange);
    return path;
  }

  /** Makes picks of what was shown by default, so that a reload comes back here whatever other tabs have picked. */
  pin(path) {
    for (const exchange of path) {
      this.picks[this.placeOf(exchange)] = exchange.id;
      this.picks[exchange.id] = this.chosen(exchange);
    }
  }

  after(exchange, index = this.chosen(exchange)) {
    return placeAfter(exchange, index);
  }

  /** How many shown exchanges follow an answer. */
  countLater(exchange, index) {
    return this.path(this.after(exchange, index)).length;
  }
}
