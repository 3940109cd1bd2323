// The live board. It is subscribed only while it can be seen, and its events hold no text.

import { byId, count, el, oncePerFrame, plural, setText } from "./dom.js";
import { History } from "./history.js";
import { Timeline } from "./timeline.js";

// The browser often shares its cores with the model.
const REST_MS = 80;
const MAX_PARTS_DESCRIBED = 6;
const MAX_SLOTS_SHOWN = 12;

export class Board {
  #connection;
  #history = new History();
  #timeline = new Timeline();
  #status = null;
  #selected = null;
  /** The name of the model that it is subscribed to. */
  #watched = null;
  #redraw = oncePerFrame(() => this.#draw(), REST_MS);

  constructor(connection) {
    this.#connection = connection;
    connection.addEventListener("state", () => {
      if (connection.state === "open") this.#startAfresh(connection.model);
      else this.#watched = null;
      this.#subscribe();
    });
    connection.addEventListener("status", ({ detail }) => {
      if (detail.model !== this.#watched) return;
      this.#status = detail;
      this.#history.noteSlots(detail.slots);
      this.#redraw();
    });
    connection.addEventListener("step", ({ detail }) => {
      if (detail.model !== this.#watched) return;
      this.#history.add(detail, this.#status?.queue ?? 0);
      this.#redraw();
    });
    document.addEventListener("visibilitychange", () => this.#subscribe());
    new ResizeObserver(() => this.#subscribe()).observe(byId("board"));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", this.#redraw);
    new MutationObserver(this.#redraw).observe(document.documentElement, { attributeFilter: ["data-theme"] });
    byId("span").addEventListener("change", this.#redraw);
    this.#allowInspection(byId("timeline"));
  }

  /** Nothing carries over from another model, or from a server that may since have restarted. */
  #startAfresh({ name, tasks, memory, vision }) {
    if (name === this.#watched) return;
    this.#history = new History();
    this.#status = this.#selected = null;
    const has = { generate: tasks.includes("generate"), memory: memory !== "none", vision };
    for (const part of document.querySelectorAll("[data-needs]")) part.hidden = !has[part.dataset.needs];
  }

  #subscribe() {
    const { state, model } = this.#connection;
    const wanted = state === "open" && !document.hidden && byId("board").clientWidth > 0 ? model.name : null;
    this.#connection.subscriptions.watch(this, wanted, { steps: true });
    this.#watched = wanted;
    this.#redraw();
  }

  #allowInspection(canvas) {
    const select = (step) => {
      this.#selected = step;
      this.#redraw();
    };
    for (const type of ["pointermove", "pointerdown"]) {
      canvas.addEventListener(type, (event) => select(this.#timeline.stepAt(event.offsetX)));
    }
    canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && select(null));
    canvas.addEventListener("blur", () => select(null));
    canvas.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const { steps } = this.#history;
      if (move) select(steps[steps.indexOf(this.#selected ?? steps.at(-1)) + move] ?? this.#selected);
    });
  }

  #draw() {
    const phase = this.#watched !== null && this.#status ? phaseOf(this.#status) : "offline";
    setText(byId("phase"), (byId("phase").dataset.phase = phase));
    byId("board").classList.toggle("stale", phase === "offline");
    byId("stale").hidden = this.#connection.state !== "lost";
    if (!this.#status) return;
    const { slots, cache, threads } = this.#status;
    setText(byId("threads"), threads && phase !== "offline" ? plural(threads, "thread") : "");
    const selected = this.#selected;
    this.#timeline.draw(this.#history, { slots: slots.length, span: Number(byId("span").value), selected });
    this.#drawFigures(phase);
    drawPool(cache);
    const { computed, used } = this.#history.ahead;
    const ahead = `Work ahead for next turns: ${plural(computed, "token")} read, ${count(used)} used`;
    setText(byId("ahead"), computed || used ? ahead : "");
    drawSlots(slots.map((slot) => (this.#history.isStarting(slot) ? { ...slot, state: "starting" } : slot)));
    byId("step").setAttribute("aria-live", selected ? "polite" : "off");
    setText(byId("step"), describeStep(selected ?? this.#history.steps.at(-1)));
  }

  #drawFigures(phase) {
    const { queue, paused } = this.#status;
    const rates = this.#status.phase === "idle" ? { prompt: 0, generated: 0 } : this.#history.rates();
    for (const [name, value] of Object.entries({ ...rates, ...this.#history.totals, queue })) {
      setText(byId(`figure-${name}`), phase === "offline" && !(name in this.#history.totals) ? "–" : count(value));
    }
    setText(byId("queue-name"), paused ? `Queued, ${count(paused)} paused` : "Queued");
  }
}

const phaseOf = ({ phase, model_state: state }) => (state === "loaded" ? phase : state);

function drawPool({ cells, active, cached, host_bytes: hostBytes, disk_bytes: diskBytes }) {
  byId("pool-active").style.width = `${(100 * active) / cells}%`;
  byId("pool-cached").style.width = `${(100 * cached) / cells}%`;
  const kept = (bytes, where) => (bytes ? ` · ${count(Math.ceil(bytes / 2 ** 20))} MiB ${where}` : "");
  const elsewhere = kept(hostBytes, "in host memory") + kept(diskBytes, "on disk");
  const free = cells - active - cached;
  setText(byId("pool"), `${count(active)} in use · ${count(cached)} cached · ${count(free)} free${elsewhere}`);
}

function drawSlots(slots) {
  const busy = slots.filter((slot) => slot.state !== "idle");
  const cards = busy.slice(0, MAX_SLOTS_SHOWN).map((slot) => {
    const priority = slot.priority && !slot.ahead ? ` · priority ${slot.priority}` : "";
    const name = el("b", {}, `Slot ${slot.id} · ${slot.ahead ? "work ahead" : `job ${slot.job}`}`);
    const state = slot.ahead ? "ahead" : slot.state;
    return el("li", { "data-state": state }, [name, el("span", {}, describeSlot(slot) + priority)]);
  });
  if (busy.length > cards.length) cards.push(el("li", {}, el("span", {}, `${count(busy.length - cards.length)} more`)));
  byId("slots").replaceChildren(...cards);
  setText(byId("occupancy"), `${count(busy.length)} of ${count(slots.length)} busy`);
}

function describeSlot({ state, prompt_tokens: prompt, computed_tokens: computed, generated_tokens: generated }) {
  const words = {
    prefill: computed
      ? `read ${count(computed)} of ${count(prompt + generated)}`
      : `${plural(prompt + generated, "token")} to read`,
    starting: `starting on ${plural(prompt, "token")}`,
    generating: `wrote ${count(generated)}`,
    encoding: "encoding a picture",
    restoring: "restoring from disk",
  };
  return words[state] ?? state;
}

function describeStep(step) {
  if (!step) return "No steps yet. Requests from every client show up here as they run.";
  const parts = step.parts.slice(0, MAX_PARTS_DESCRIBED).map(step.outcome === "ok" ? describePart : describeLostPart);
  if (step.parts.length > parts.length) parts.push(`${step.parts.length - parts.length} more`);
  const outcome = step.outcome === "ok" ? "took" : `${step.outcome} after`;
  const cached = step.cached_tokens
    ? ` ${plural(step.cached_tokens, "token")} came from the cache${step.restored ? " on disk" : ""}.`
    : "";
  const pauses = step.pauses ? ` It followed ${plural(step.pauses, "pause")}.` : "";
  return `Step ${count(step.number)} ${outcome} ${count(step.seconds * 1000)} ms: ${parts.join(", ")}.${cached}${pauses}`;
}

function describeLostPart({ job, kind, tokens }) {
  return `job ${job} lost its work on ${kind === "encode" ? "a picture" : plural(tokens, "token")}`;
}

function describePart({ job, kind, tokens, drafted, accepted, ahead }) {
  if (kind === "encode") return `job ${job} worked on a picture`;
  if (kind === "prefill") return `job ${job} read ${count(tokens)}${ahead ? " ahead" : ""}`;
  const guesses = drafted ? ` (${accepted} of ${drafted} guesses right)` : "";
  return `job ${job} wrote ${tokens - drafted + accepted}${guesses}`;
}
