// The system prompt, the sampling settings and the theme. An empty field leaves the choice to the model.

import { byId } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

export class Settings {
  #form = byId("settings-form");
  #numbers = [...this.#form.querySelectorAll("input[type=number]")];
  #fields = [...this.#numbers, byId("system"), byId("theme"), byId("answer-count")];

  constructor() {
    const stored = loadSettings();
    for (const field of this.#fields) {
      if (field.name in stored) field.value = stored[field.name] ?? "";
      field.addEventListener("change", () => this.#save([field]));
    }
    byId("open-settings").addEventListener("click", () => byId("settings").showModal());
    byId("reset-settings").addEventListener("click", () => {
      this.#form.reset();
      this.#save(this.#fields);
    });
    this.#applyTheme();
  }

  showDefaults(model) {
    for (const field of this.#numbers) {
      const value = model.sampling_defaults[field.name];
      if (value !== undefined) field.placeholder = Number(value.toPrecision(3));
    }
  }

  forRequest() {
    const given = this.#numbers.map((field) => [field.name, valueOf(field)]).filter(([, value]) => value !== null);
    const n = Number(byId("answer-count").value) || 1;
    return { system: byId("system").value.trim(), options: { ...Object.fromEntries(given), n } };
  }

  #save(fields) {
    saveSettings({ ...loadSettings(), ...Object.fromEntries(fields.map((field) => [field.name, valueOf(field)])) });
    this.#applyTheme();
  }

  #applyTheme() {
    document.documentElement.dataset.theme = byId("theme").value;
  }
}

function valueOf(field) {
  if (field.name === "system" || field.name === "theme") return field.value;
  return field.value && field.validity.valid ? Number(field.value) : null;
}
