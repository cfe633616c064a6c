// A panel draws a frame with an overlay: the heatmap, attention points, gaze and face boxes.
const SPEAKING_THRESHOLD = 0.5;
const MARKER_REFERENCE_SIZE = 600; // pixels; markers are scaled down in a smaller viewport
const OVERLAY_CONTROL_IDS = ["opacity", "points", "gaze", "faces"];

async function decodeImage(url) {
  const image = createElement("img", { src: url });
  await image.decode();
  return image;
}

class Panel {
  constructor(metadata) {
    this.metadata = metadata;
    this.layerIndex = 0;
    this.adjustmentText = ""; // describes the fusion settings that the sliders have changed
    this.frameCanvas = createElement("canvas", { className: "frame" });
    this.overlayCanvas = createElement("canvas", { className: "overlay", role: "img", ariaLabel: "Saliency overlay" });
    this.statusText = createElement("p", {});
    this.settingsText = createElement("small", {});
    this.viewport = createElement("div", { className: "viewport" }, this.frameCanvas, this.overlayCanvas, this.statusText);
    this.caption = createElement("figcaption", {}, createElement("b", {}, this.title), " ", this.settingsText);
    this.figure = createElement("figure", {}, this.caption, createElement("div", { className: "viewport-container" }, this.viewport));
    $("panels").append(this.figure);
    this.updateCaption();
  }

  get title() {
    const { model, label } = this.metadata;
    return label && label !== model ? `${model} (${label})` : model;
  }

  updateCaption() {
    const { metadata, adjustmentText, layerIndex } = this;
    const layer = layerIndex ? `${metadata.layers[layerIndex]} stream` : "";
    const settings = adjustmentText ? [...(metadata.overrides ?? []), adjustmentText] : [formatOverrides(metadata)];
    this.caption.title = this.settingsText.textContent = [...settings, layer].filter(Boolean).join("; ");
  }

  setAspectRatio(height, width) {
    this.viewport.style.setProperty("--aspect", width / height);
  }

  drawFrame(image) {
    const [context, width, height] = resetCanvas(this.frameCanvas);
    context.drawImage(image, 0, 0, width, height);
  }

  // Draws map `index` of `block`, whose image stacks maps of `mapHeight` pixels. Without a block, draws only `gaze`.
  drawOverlay(block, index, mapHeight, gaze = []) {
    const [context, width, height] = resetCanvas(this.overlayCanvas);
    if (block) {
      context.globalAlpha = $("opacity").value;
      context.drawImage(block.image, 0, index * mapHeight, block.image.width, mapHeight, 0, 0, width, height);
      context.globalAlpha = 1;
    }
    const scale = Math.max(0.6, Math.min(1, Math.max(width, height) / MARKER_REFERENCE_SIZE));
    const traceCircle = (x, y, radius) => {
      context.beginPath();
      context.arc(x * width, y * height, radius * scale, 0, 2 * Math.PI);
    };
    Object.assign(context, { fillStyle: "#fff", strokeStyle: "#000", font: `bold ${13 * scale}px system-ui` });
    for (const [x, y] of $("gaze").checked ? gaze : []) {
      traceCircle(x, y, 3.5);
      context.fill();
      context.stroke();
    }
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5, shadowColor: "#000", shadowBlur: 3 });
    const points = (block?.points[index] ?? []).slice(0, Math.max(0, $("points").value)).filter(([x]) => x >= 0);
    points.forEach(([x, y], rank) => {
      traceCircle(x, y, 15);
      context.stroke();
      context.fillText(rank + 1, x * width + 16 * scale, y * height - 10 * scale);
    });
    for (const [trackId, left, top, boxWidth, boxHeight, speaking] of ($("faces").checked && block?.faces?.[index]) || []) {
      const isSpeaking = speaking >= SPEAKING_THRESHOLD;
      context.fillStyle = context.strokeStyle = isSpeaking ? "#5f6" : "#ccd";
      context.lineWidth = isSpeaking ? 3 : 1;
      context.strokeRect(left * width, top * height, boxWidth * width, boxHeight * height);
      const label = isSpeaking ? `face ${trackId}, speaking` : `face ${trackId}`;
      const position = [left * width, Math.max(12, top * height - 5)];
      Object.assign(context, { strokeStyle: "#000", lineWidth: 3, lineJoin: "round" }).strokeText(label, ...position);
      context.fillText(label, ...position);
    }
  }

  // Binds the page's layer selector and config display to this panel.
  bindControls(onLayerChange) {
    const options = this.metadata.layers.map((name, index) => {
      const radio = createElement("input", { type: "radio", name: "layer", value: name, checked: index === this.layerIndex });
      radio.onchange = () => {
        this.layerIndex = index;
        this.updateCaption();
        onLayerChange();
      };
      return createElement("label", {}, radio, name);
    });
    $("layer-options").replaceChildren(...options);
    $("config").textContent = JSON.stringify(this.metadata.config, null, 1);
    for (const figure of $("panels").children) figure.classList.toggle("selected", figure === this.figure);
  }
}

function bindOverlayControls(metadata, onChange) {
  $("colorbar").src = metadata.colorbar;
  for (const id of OVERLAY_CONTROL_IDS) $(id).oninput = onChange;
}

function showMessages(messages) {
  $("messages").replaceChildren(...[...new Set(messages)].map((message) => createElement("li", {}, message)));
}
