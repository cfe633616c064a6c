// The live page. It retains the last frame, so that its controls still work after the server has stopped.
const POLL_INTERVAL_S = 0.066;

async function decodeLiveFrame(frame) {
  const layers = new Map();
  for (const [name, layer] of Object.entries(frame.layers)) layers.set(name, { ...layer, image: await decodeImage(layer.heat) });
  return { image: await decodeImage(frame.image), layers };
}

async function showLive(metadata) {
  const panel = new Panel(metadata.panel);
  const getLayerName = () => metadata.panel.layers[panel.layerIndex];
  let latestFrame = null;
  let isRunning = true;

  function drawLatestFrame() {
    if (!latestFrame) return;
    const layer = latestFrame.layers.get(getLayerName());
    panel.setAspectRatio(latestFrame.image.height, latestFrame.image.width);
    panel.drawFrame(latestFrame.image);
    panel.drawOverlay(layer, 0, layer?.image.height);
    panel.statusText.textContent = layer || isRunning ? "" : "This layer was not received before the server stopped.";
    panel.overlayCanvas.dataset.rendered = layer ? getLayerName() : "";
  }

  setTitle(metadata.name);
  bindOverlayControls(metadata, drawLatestFrame);
  panel.setAspectRatio(9, 16);
  panel.bindControls(drawLatestFrame);
  new ResizeObserver(drawLatestFrame).observe($("panels"));
  try {
    while (isRunning) {
      const url = `latest.json?layer=${encodeURIComponent(getLayerName())}`;
      const [state] = await Promise.all([fetchJson(url), sleep(POLL_INTERVAL_S)]);
      if (state.frame) {
        latestFrame = await decodeLiveFrame(state.frame);
        showMessages([state.frame.status]);
      }
      isRunning = !state.hasEnded;
      setBanner(state.message);
      drawLatestFrame();
    }
    fetch("acknowledge.json").catch(() => {}); // The server may stop before it responds.
  } catch (error) {
    isRunning = false;
    setBanner(error.message);
  }
}

showLive(readEmbeddedMetadata());
