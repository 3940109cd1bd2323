// The steps that the board has seen, on a clock that skips idle time, so the last traffic stays in view.

const LONGEST_GAP_SECONDS = 0.3;
const KEPT_SECONDS = 60;
const MAX_STEPS = 20000;
const RATE_SECONDS = 2;
// The step that was running when a job got its slot, and the job's own first.
const STEPS_TO_START = 2;

export class History {
  steps = [];
  totals = { cached: 0, pauses: 0, aborts: 0 };
  ahead = { computed: 0, used: 0 };
  #restoring = new Set();
  /** For each job in a slot, how many steps have ended since it was first seen there. */
  #ages = new Map();

  /** A restore is no step of its own, so it is remembered until its job's next one. */
  noteSlots(slots) {
    const seated = new Set(slots.map((slot) => slot.job));
    this.#ages = new Map([...seated].map((job) => [job, this.#ages.get(job) ?? 0]));
    for (const { state, job } of slots) if (state === "restoring") this.#restoring.add(job);
    // A short job's last status can overtake its steps.
    if (this.#restoring.size > slots.length)
      this.#restoring = new Set([...this.#restoring].filter((job) => seated.has(job)));
  }

  /** The engine calls a job "waiting" until its first step has ended, as it does one that has no room in the pool. */
  isStarting({ state, job, generated_tokens: generated }) {
    return state === "waiting" && !generated && this.#ages.get(job) < STEPS_TO_START;
  }

  get now() {
    return this.steps.at(-1)?.end ?? 0;
  }

  add(step, queue) {
    for (const [job, age] of this.#ages) this.#ages.set(job, age + 1);
    const last = this.steps.at(-1);
    const gap = last ? step.started - last.started - last.seconds : 0;
    const start = this.now + Math.max(0, Math.min(gap, LONGEST_GAP_SECONDS));
    const restored = step.parts.filter((part) => this.#restoring.delete(part.job)).length > 0;
    this.steps.push({ ...step, ...tokensOf(step), start, end: start + step.seconds, queue, restored });
    this.totals.cached += step.cached_tokens;
    this.ahead.used += step.ahead_tokens_used;
    for (const part of step.parts) if (part.ahead && step.outcome === "ok") this.ahead.computed += part.tokens;
    this.totals.pauses += step.pauses;
    this.totals.aborts += step.outcome === "aborted";
    if (this.steps.length > MAX_STEPS) this.steps = this.since(this.now - KEPT_SECONDS).slice(-MAX_STEPS / 2);
  }

  since(time) {
    return this.steps.slice(this.steps.findLastIndex((step) => step.end < time) + 1);
  }

  /** Tokens a second over the latest steps. Aborted work and wrong guesses do not count. */
  rates() {
    const recent = this.since(this.now - RATE_SECONDS);
    const seconds = recent.length && this.now - recent[0].start;
    const rate = (field) => seconds && sum(recent, (step) => (step.outcome === "ok" ? step[field] : 0)) / seconds;
    return { prompt: rate("prefill") + rate("ahead"), generated: rate("written") };
  }
}

function tokensOf({ parts }) {
  const of = (kind) => parts.filter((part) => part.kind === kind);
  return {
    prefill: sum(of("prefill"), (part) => (part.ahead ? 0 : part.tokens)),
    ahead: sum(of("prefill"), (part) => (part.ahead ? part.tokens : 0)),
    generate: sum(of("generate"), (part) => part.tokens),
    written: sum(of("generate"), (part) => part.tokens - part.drafted + part.accepted),
  };
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
