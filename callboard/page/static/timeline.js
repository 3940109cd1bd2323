// Draws steps against time: events, a lane for each slot, the size of each batch, and the queue.

import { byId, count } from "./dom.js";

const GUTTER = 54;
const GAP = 10;
const HEIGHTS = { events: 38, label: 15, lanes: 208, lane: 28, batch: 64, queue: 26, axis: 18 };
const MIN_LANES = 8;
const TICKS = 5;

export class Timeline {
  #canvas = byId("timeline");
  #pen = this.#canvas.getContext("2d");
  #colors;
  #view = null;

  draw(history, { slots, span, selected }) {
    const from = Math.max(0, history.now - span);
    const steps = history.since(from);
    const used = steps.reduce((most, step) => Math.max(most, ...step.parts.map((part) => part.slot + 1)), 0);
    const lanes = Math.max(used, Math.min(slots, MIN_LANES));
    const lane = Math.min(HEIGHTS.lane, HEIGHTS.lanes / lanes);
    const batchTop = HEIGHTS.events + lanes * lane + GAP;
    const queueTop = batchTop + HEIGHTS.batch + GAP;
    const bottom = queueTop + HEIGHTS.queue;
    const width = this.#prepare(bottom + HEIGHTS.axis);
    const x = (time) => GUTTER + (Math.max(0, time - from) / span) * (width - GUTTER);
    // Many steps can share a pixel, so the rare kinds are painted last.
    const rarity = (step) => (step.outcome !== "ok" ? 2 : Number(step.parts.some((part) => part.kind !== "generate")));
    this.#view = { steps, layered: steps.toSorted((a, b) => rarity(a) - rarity(b)), x, width };

    this.#drawLanes(lanes, lane);
    this.#drawBars("batch", batchTop, HEIGHTS.batch, ["generate", "prefill", "ahead"]);
    this.#drawBars("queue", queueTop, HEIGHTS.queue, ["queue"]);
    this.#drawEvents(HEIGHTS.events + lanes * lane);
    this.#drawAxis(span, bottom);
    if (steps.includes(selected)) {
      this.#pen.globalAlpha = 0.25;
      this.#box("text", x(selected.start), 0, Math.max(2, x(selected.end) - x(selected.start)), bottom);
    }
  }

  stepAt(offsetX) {
    return this.#view?.steps.findLast((step) => this.#view.x(step.start) <= offsetX) ?? null;
  }

  #prepare(height) {
    const canvas = this.#canvas;
    const width = canvas.clientWidth;
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    this.#pen.scale(devicePixelRatio, devicePixelRatio);
    this.#pen.font = `500 10.5px ${getComputedStyle(canvas).fontFamily}`;
    this.#pen.textBaseline = "middle";
    // The style sheet owns the colours, so the drawing follows the theme.
    const swatches = [...document.querySelectorAll("[data-color]")];
    this.#colors = Object.fromEntries(swatches.map((each) => [each.dataset.color, getComputedStyle(each).color]));
    return width;
  }

  #drawLanes(lanes, height) {
    const { layered, width } = this.#view;
    const top = (slot) => HEIGHTS.events + slot * height;
    const thickness = height * 0.84;
    for (let slot = 0; slot < lanes; slot++) {
      this.#box("track", GUTTER, top(slot), width - GUTTER, thickness);
      if (slot % Math.ceil(12 / height) === 0) this.#label("muted", `slot ${slot}`, 0, top(slot) + thickness / 2);
    }
    for (const step of layered) {
      const [left, length] = this.#extent(step);
      for (const { slot, kind, tokens, ahead } of step.parts) {
        const color = step.outcome === "ok" ? (ahead ? "ahead" : kind) : "abort";
        this.#box(color, left, top(slot), length, thickness);
        if (tokens > 1 && height > 14 && this.#pen.measureText(tokens).width + 3 < length) {
          this.#label("ink", tokens, left + length / 2, top(slot) + thickness / 2 + 0.5, "center");
        }
      }
    }
  }

  /** Stacked bars on a square-root scale, on which one stream's token still shows beside a chunk of hundreds. */
  #drawBars(name, top, height, fields) {
    const { steps, layered, width } = this.#view;
    const total = (step, some) => some.reduce((sum, field) => sum + step[field], 0);
    const most = steps.reduce((high, step) => Math.max(high, total(step, fields)), 0);
    this.#box("track", GUTTER, top, width - GUTTER, height);
    this.#label("muted", name, 0, top + 7);
    if (!most) return;
    this.#label("muted", `≤ ${count(most)}`, 0, top + 20);
    for (const step of layered) {
      const [left, length] = this.#extent(step);
      for (let layers = fields.length; layers > 0; layers--) {
        const tall = height * Math.sqrt(total(step, fields.slice(0, layers)) / most);
        const color = step.outcome === "ok" || name === "queue" ? fields[layers - 1] : "abort";
        if (step[fields[layers - 1]]) this.#box(color, left, top + height - tall, length, tall);
      }
    }
  }

  #drawEvents(bottom) {
    const { steps, x, width } = this.#view;
    const marks = steps.flatMap((step) =>
      [
        step.cached_tokens && ["cache", `${count(step.cached_tokens)} cached`, x(step.start)],
        step.restored && ["cache", "from disk", x(step.start)],
        step.pauses && ["pause", "pause", x(step.start)],
        step.outcome !== "ok" && ["abort", step.outcome, x(step.end)],
      ].filter(Boolean),
    );
    // Labels that would overlap give way to the rarer event.
    const rows = [[], []];
    for (const kind of ["abort", "pause", "cache"]) {
      for (const [color, text, at] of marks.filter((mark) => mark[0] === kind)) {
        const length = this.#pen.measureText(text).width + 8;
        const left = Math.max(0, Math.min(at - 0.75, width - length));
        const row = rows.findLastIndex((taken) => taken.every((each) => left > each.end || left + length < each.left));
        rows[row]?.push({ color, text, left, end: left + length });
        const top = row < 0 ? HEIGHTS.events - 5 : row * (HEIGHTS.label + 2);
        this.#box(color, at - 0.75, top, 1.5, HEIGHTS.events - top);
        if (color === "pause") this.#box(color, at - 0.75, top, 1.5, bottom - 4 - top);
      }
    }
    rows.forEach((labels, row) => {
      for (const { color, text, left, end } of labels) {
        this.#box(color, left, row * (HEIGHTS.label + 2), end - left, HEIGHTS.label);
        this.#label("ink", text, left + 4, row * (HEIGHTS.label + 2) + 8);
      }
    });
  }

  #drawAxis(span, top) {
    for (let tick = 0; tick <= TICKS; tick++) {
      const at = GUTTER + (tick / TICKS) * (this.#view.width - GUTTER);
      const align = tick === 0 ? "left" : tick === TICKS ? "right" : "center";
      this.#label("muted", `${(span * tick) / TICKS} s`, at, top + 11, align);
    }
  }

  /** Chunks of a prompt stand apart. A stream's many short steps run together, with no seams. */
  #extent(step) {
    const snap = (position) => Math.round(position * devicePixelRatio) / devicePixelRatio;
    const left = snap(this.#view.x(step.start));
    const length = snap(this.#view.x(step.end)) - left;
    return [left, length > (step.prefill || step.ahead ? 3 : 16) ? length - 1 : length + 1];
  }

  #box(color, x, y, width, height) {
    this.#pen.fillStyle = this.#colors[color];
    this.#pen.fillRect(x, y, width, height);
  }

  #label(color, text, x, y, align = "left") {
    this.#pen.fillStyle = this.#colors[color];
    this.#pen.textAlign = align;
    this.#pen.fillText(text, x, y);
  }
}
