// The system prompt, the sampling settings and the theme. An empty field leaves the choice to the model.

import { byId, plural } from "./dom.js";
import { notify } from "./notices.js";
import { read, watchOtherTabs, write } from "./store.js";

const NAME = ["settings"];
const DEFAULTS = { theme: "auto", n: 1 };

export class Settings {
  #form = byId("settings-form");
  #numbers = [...this.#form.querySelectorAll("input[type=number]")];
  #fields = [...this.#numbers, byId("system"), byId("theme"), byId("answer-count")];
  /** What is in force. A field that holds something invalid does not change it. */
  #values = {};

  constructor() {
    this.#apply(read(NAME));
    watchOtherTabs(({ kind, record }) => kind === "settings" && this.#apply(record));
    for (const field of this.#fields) {
      // Half of a number is another number.
      field.addEventListener(field.type === "textarea" ? "input" : "change", () => {
        if (field.reportValidity()) this.#save({ [field.name]: valueOf(field) });
      });
    }
    byId("open-settings").addEventListener("click", () => {
      for (const field of this.#fields) this.#show(field);
      byId("settings").showModal();
    });
    byId("reset-settings").addEventListener("click", () => this.#reset());
  }

  showDefaults({ model, limits }) {
    const defaults = { ...model.sampling_defaults };
    for (const [name, value] of Object.entries(defaults)) defaults[name] = Number(value.toPrecision(3));
    const cap = (defaults.max_tokens = limits.max_tokens);
    byId("cap").textContent = cap ? `This server ends every answer at ${plural(cap, "token")} or fewer.` : "";
    for (const field of this.#numbers) {
      field.dataset.placeholder ??= field.placeholder;
      field.placeholder = defaults[field.name] ?? field.dataset.placeholder;
    }
  }

  forRequest() {
    const given = this.#numbers
      .map(({ name }) => [name, this.#values[name]])
      .filter(([, value]) => Number.isFinite(value));
    const n = Number(byId("answer-count").value) || 1;
    return { system: byId("system").value.trim(), options: { ...Object.fromEntries(given), n } };
  }

  #reset() {
    const names = this.#fields.filter((field) => field.form === this.#form).map((field) => field.name);
    const before = Object.fromEntries(names.map((name) => [name, this.#values[name] ?? null]));
    byId("settings").close();
    notify("The settings were reset.", () => this.#save(before));
    this.#save(Object.fromEntries(names.map((name) => [name, null])));
  }

  #save(changes) {
    write(NAME, { ...read(NAME), ...changes });
    this.#apply(changes);
  }

  #apply(values) {
    const before = this.#values;
    this.#values = { ...before, ...values };
    for (const field of this.#fields) if (this.#values[field.name] !== before[field.name]) this.#show(field);
    document.documentElement.dataset.theme = byId("theme").value;
  }

  #show(field) {
    const text = String(this.#values[field.name] ?? DEFAULTS[field.name] ?? "");
    if (field.value !== text || !field.validity.valid) field.value = text;
  }
}

function valueOf(field) {
  if (field.name === "system" || field.name === "theme") return field.value;
  return field.value ? Number(field.value) : null;
}
