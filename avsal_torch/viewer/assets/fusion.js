// The fusion selector and sliders of one panel. The server recomputes the maps and formats the command line.
const TIMELINE_DEBOUNCE_S = 0.4;

class FusionControls {
  // Values that the user has set. Settings with the same name and range share a value across fusion kinds.
  #userValues = new Map();

  constructor(panel, onChange) {
    Object.assign(this, { panel, onChange, slidersByKind: panel.metadata.slidersByKind ?? {} });
    this.kind = this.storedKind = Object.keys(this.slidersByKind)[0];
  }

  // Binds the page's fusion controls to this panel.
  bindControls() {
    $("fusion").hidden = !this.kind;
    this.#showCommand();
    if (!this.kind) return;
    const createOption = (kind) => new Option(kind === this.storedKind ? `${kind} (stored)` : kind, kind);
    $("fusion-kind").replaceChildren(...Object.keys(this.slidersByKind).map(createOption));
    $("fusion-kind").value = this.kind;
    $("fusion-kind").onchange = () => this.#selectKind($("fusion-kind").value);
    $("reset").onclick = () => {
      this.#userValues.clear();
      this.#selectKind(this.storedKind);
    };
    $("sliders").replaceChildren(...this.slidersByKind[this.kind].map((setting) => this.#createSliderRow(setting)));
  }

  #selectKind(kind) {
    this.kind = kind;
    this.bindControls();
    this.#applySettings();
  }

  #getKey({ name, min, max }) {
    return `${name} ${min} ${max}`;
  }

  #getValue(setting) {
    return this.#userValues.get(this.#getKey(setting)) ?? setting.initial;
  }

  #createSliderRow(setting) {
    const { name, min, max, initial, help } = setting;
    const value = this.#getValue(setting);
    const bounds = { min: Math.min(min, initial), max: Math.max(max, initial) };
    const slider = createElement("input", { type: "range", name, ...bounds, step: "any", value, ariaLabel: name });
    const field = createElement("input", { type: "number", name: `${name}-field`, step: "any", value, ariaLabel: `${name} value` });
    const resetButton = createElement("button", { type: "button", ariaLabel: `Reset ${name}` }, "Reset");
    const setValue = (newValue) => {
      this.#userValues.set(this.#getKey(setting), (slider.value = newValue));
      this.#applySettings();
    };
    slider.oninput = () => setValue((field.value = Number(slider.valueAsNumber.toFixed(2))));
    field.oninput = () => Number.isFinite(field.valueAsNumber) && setValue(field.valueAsNumber);
    resetButton.onclick = () => setValue((field.value = initial));
    const description = `${help} ${this.kind === this.storedKind ? "Stored" : "Default"}: ${initial}.`;
    return createElement("div", { className: "setting" }, name, slider, field, resetButton, createElement("small", {}, description));
  }

  async #applySettings() {
    const { panel } = this;
    const isStoredKind = this.kind === this.storedKind;
    const changed = this.slidersByKind[this.kind].filter((setting) => !isStoredKind || this.#getValue(setting) !== setting.initial);
    const parameters = [["kind", this.kind], ...changed.map((setting) => [setting.name, this.#getValue(setting)])];
    const query = (this.latestQuery = isStoredKind && !changed.length ? "" : `?${new URLSearchParams(parameters)}`);
    try {
      // Requesting the command first validates the query: the server rejects a value that is out of range.
      const command = await fetchJson(`${panel.metadata.baseUrl}command.json${query}`);
      if (query !== this.latestQuery) return;
      Object.assign(panel, { query, command });
      panel.adjustmentText = query && `adjusted to ${parameters.map((pair) => pair.join("=")).join(" ")}`;
      panel.updateCaption();
      setBanner("");
      this.#showCommand();
      this.onChange();
      await sleep(TIMELINE_DEBOUNCE_S);
      if (query !== this.latestQuery) return;
      const timeline = await fetchJson(`${panel.metadata.baseUrl}timeline.json${query}`);
      if (query !== this.latestQuery) return;
      panel.timeline = timeline;
      this.onChange();
    } catch (error) {
      if (query === this.latestQuery) setBanner(error.message);
    }
  }

  #showCommand() {
    $("command-section").hidden = !this.panel.command;
    // One inline block per token prevents line breaks after the hyphens of flags.
    const tokens = (this.panel.command ?? "").split(" ").map((token) => createElement("span", {}, token));
    $("command").replaceChildren(...tokens.flatMap((token, index) => (index ? [" ", token] : [token])));
  }
}
