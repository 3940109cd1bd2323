// The live board. It is subscribed only while it can be seen, and its events hold no text.

import { byId, count, el, oncePerFrame, plural, setText } from "./dom.js";
import { History } from "./history.js";
import { Timeline } from "./timeline.js";

// The browser often shares its cores with the model.
const REST_MS = 80;
const MAX_PARTS_DESCRIBED = 8;

export class Board {
  #connection;
  #history = new History();
  #timeline = new Timeline();
  #status = null;
  #selected = null;
  #subscribed = false;
  #redraw = oncePerFrame(() => this.#draw(), REST_MS);

  constructor(connection) {
    this.#connection = connection;
    connection.addEventListener("state", () => {
      this.#subscribed = false;
      this.#subscribe();
    });
    connection.addEventListener("status", ({ detail }) => {
      this.#status = detail;
      this.#redraw();
    });
    connection.addEventListener("step", ({ detail }) => {
      this.#history.add(detail, this.#status?.queue ?? 0);
      this.#redraw();
    });
    document.addEventListener("visibilitychange", () => this.#subscribe());
    new ResizeObserver(() => this.#subscribe()).observe(byId("board"));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", this.#redraw);
    // The span and the theme.
    document.addEventListener("change", this.#redraw);
    document.addEventListener("reset", this.#redraw);
    this.#allowInspection(byId("timeline"));
  }

  #subscribe() {
    const wanted = this.#connection.state === "open" && !document.hidden && byId("board").clientWidth > 0;
    if (wanted !== this.#subscribed) this.#connection.send({ type: "subscribe", status: wanted, steps: wanted });
    this.#subscribed = wanted;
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
    const phase = this.#subscribed && this.#status ? this.#status.phase : "offline";
    setText(byId("phase"), (byId("phase").dataset.phase = phase));
    if (phase === "offline") return;
    const { slots, cache } = this.#status;
    const selected = this.#selected;
    this.#timeline.draw(this.#history, { slots: slots.length, span: Number(byId("span").value), selected });
    this.#drawFigures();
    drawPool(cache);
    drawSlots(slots);
    byId("step").setAttribute("aria-live", selected ? "polite" : "off");
    setText(byId("step"), describeStep(selected ?? this.#history.steps.at(-1)));
  }

  #drawFigures() {
    const { phase, queue, paused } = this.#status;
    const rates = phase === "idle" ? { prompt: 0, generated: 0 } : this.#history.rates();
    for (const [name, value] of Object.entries({ ...rates, ...this.#history.totals, queue })) {
      setText(byId(`figure-${name}`), count(value));
    }
    setText(byId("queue-name"), paused ? `Queued, ${count(paused)} paused` : "Queued");
  }
}

function drawPool({ cells, active, cached, host_bytes: hostBytes }) {
  byId("pool-active").style.width = `${(100 * active) / cells}%`;
  byId("pool-cached").style.width = `${(100 * cached) / cells}%`;
  const host = hostBytes ? ` · ${count(hostBytes / 2 ** 20)} MiB in host memory` : "";
  const free = cells - active - cached;
  setText(byId("pool"), `${count(active)} in use · ${count(cached)} cached · ${count(free)} free${host}`);
}

function drawSlots(slots) {
  byId("slots").replaceChildren(
    ...slots.map((slot) => {
      const job = slot.job === null ? "" : ` · job ${slot.job}`;
      const priority = slot.priority ? ` · priority ${slot.priority}` : "";
      const name = el("b", {}, `Slot ${slot.id}${job}`);
      return el("li", { "data-state": slot.state }, [name, el("span", {}, describeSlot(slot) + priority)]);
    }),
  );
}

function describeSlot({ state, prompt_tokens: prompt, computed_tokens: computed, generated_tokens: generated }) {
  if (state === "prefill") return `read ${count(computed)} of ${count(prompt + generated)}`;
  return state === "generating" ? `wrote ${count(generated)}` : state;
}

function describeStep(step) {
  if (!step) return "No steps yet. Requests from every client show up here as they run.";
  const parts = step.parts.slice(0, MAX_PARTS_DESCRIBED).map(describePart);
  if (step.parts.length > parts.length) parts.push(`${step.parts.length - parts.length} more`);
  const outcome = step.outcome === "ok" ? "took" : `${step.outcome} after`;
  const cached = step.cached_tokens ? ` ${plural(step.cached_tokens, "token")} came from the cache.` : "";
  const pauses = step.pauses ? ` It followed ${plural(step.pauses, "pause")}.` : "";
  return `Step ${count(step.number)} ${outcome} ${count(step.seconds * 1000)} ms: ${parts.join(", ")}.${cached}${pauses}`;
}

function describePart({ job, kind, tokens, drafted, accepted }) {
  if (kind === "prefill") return `job ${job} read ${count(tokens)}`;
  const guesses = drafted ? ` (${accepted} of ${drafted} guesses right)` : "";
  return `job ${job} wrote ${tokens - drafted + accepted}${guesses}`;
}
