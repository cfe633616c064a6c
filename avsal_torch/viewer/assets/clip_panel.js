// A panel that loads and draws one model's map for any timestamp of a clip.
class ClipPanel extends Panel {
  #blockCache = new BlockCache(async (content) => ({ ...content, image: await decodeImage(content.heat) }));
  #isDrawing = false;
  #pendingRequest = null;

  // `loadGaze` is an async function from a timestamp to gaze positions.
  constructor(metadata, framesPerBlock, loadGaze) {
    super(metadata);
    Object.assign(this, { framesPerBlock, loadGaze, query: "", timeline: metadata.timeline, command: metadata.command });
    this.setAspectRatio(...metadata.shape);
  }

  // Requests that arrive during a draw are coalesced, so that dragging a slider queues no stale work.
  async requestDraw(time, isPlaying) {
    this.#pendingRequest = { time, isPlaying };
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    this.overlayCanvas.classList.add("stale");
    while (this.#pendingRequest) {
      const request = this.#pendingRequest;
      this.#pendingRequest = null;
      await this.#drawMap(request);
    }
    this.overlayCanvas.classList.remove("stale");
    this.#isDrawing = false;
  }

  async #drawMap({ time, isPlaying }) {
    const times = this.metadata.time;
    const frameIndex = findTimeIndex(times, time);
    const blockIndex = Math.floor(frameIndex / this.framesPerBlock);
    const hasMap = times[0] <= time + TIME_TOLERANCE_S && time <= times.at(-1) + TIME_TOLERANCE_S;
    const renderKey = `${this.layerIndex} ${frameIndex} ${this.query}`;
    try {
      const [block, gaze] = await Promise.all([hasMap ? this.#getBlock(blockIndex) : null, this.loadGaze(time)]);
      this.drawOverlay(block, frameIndex % this.framesPerBlock, this.metadata.shape[0], gaze);
      this.statusText.textContent = hasMap ? "" : "This result has no map at this time.";
      this.overlayCanvas.dataset.rendered = renderKey;
      // Prefetch the next block. An error is reported only when that block is drawn.
      if (isPlaying && (blockIndex + 1) * this.framesPerBlock < times.length) this.#getBlock(blockIndex + 1).catch(() => {});
    } catch {
      this.drawOverlay(null);
      this.statusText.textContent = "The maps of this frame cannot be loaded.";
      this.overlayCanvas.dataset.rendered = "";
    }
  }

  #getBlock(blockIndex) {
    const query = this.layerIndex ? "" : this.query; // Fusion settings affect only layer 0.
    return this.#blockCache.getBlock(`${this.metadata.baseUrl}blocks/${this.layerIndex}-${blockIndex}.js${query}`);
  }
}
