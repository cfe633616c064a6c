// The clip page: one panel per model, all driven by one player.
const MAX_GAZE_OFFSET_S = 0.1;

// Returns an async function from a timestamp to the normalized gaze positions in that frame.
function createGazeLoader({ gaze, framesPerBlock }) {
  const cache = new BlockCache();
  return async (time) => {
    if (!gaze) return [];
    const frameIndex = findTimeIndex(gaze.time, time);
    if (Math.abs(gaze.time[frameIndex] - time) > MAX_GAZE_OFFSET_S) return [];
    const block = await cache.getBlock(`blocks/gaze-${Math.floor(frameIndex / framesPerBlock)}.js`);
    return block[frameIndex % framesPerBlock];
  };
}

// Returns the sorted union of the panels' timestamps within the displayed range.
function mergeTimestamps({ panels, range: [first, last] = [-Infinity, Infinity] }) {
  const times = [...new Set(panels.flatMap((panel) => panel.time))].sort((a, b) => a - b);
  return times.filter((time) => first - TIME_TOLERANCE_S <= time && time <= last + TIME_TOLERANCE_S);
}

// Returns the index in the whole clip of the frame at `time`. Reports from before 0.6.0 have no `firstFrame`.
function getClipFrameIndex({ panels }, time) {
  const panel = panels.find((candidate) => candidate.time.includes(time));
  return (panel.firstFrame ?? 0) + panel.time.indexOf(time);
}

// Chooses the column count that maximizes the panel size.
function layOutPanels(panels) {
  const { clientWidth, clientHeight } = $("panels");
  const [height, width] = panels[0].metadata.shape;
  const getPanelWidth = (columnCount) =>
    Math.min(clientWidth / columnCount, (clientHeight / Math.ceil(panels.length / columnCount)) * (width / height));
  const columnCount = panels.map((_, index) => index + 1).reduce((a, b) => (getPanelWidth(b) > getPanelWidth(a) ? b : a));
  $("panels").style.gridTemplateColumns = `repeat(${columnCount}, minmax(0, 1fr))`;
}

function showClip(metadata) {
  const loadGaze = createGazeLoader(metadata);
  const panels = metadata.panels.map((panelMetadata) => new ClipPanel(panelMetadata, metadata.framesPerBlock, loadGaze));
  const times = mergeTimestamps(metadata);
  const player = new Player(times, getClipFrameIndex(metadata, times[0]), metadata.media, drawMaps, drawFrames);
  const timeline = times.length > 1 ? new Timeline(times[0], times.at(-1), (time) => player.seekTime(time)) : null;
  const controls = panels.map((panel) => new FusionControls(panel, refreshView));

  function drawMaps() {
    for (const panel of panels) panel.requestDraw(player.time, player.isPlaying);
    timeline?.draw(player.time);
  }

  function drawFrames() {
    const { frameImage } = player;
    for (const panel of panels) {
      panel.frameCanvas.classList.toggle("stale", !frameImage);
      if (frameImage) panel.drawFrame(frameImage);
    }
  }

  function refreshView() {
    timeline?.setPanel(panels[$("model").selectedIndex]);
    drawMaps();
  }

  function selectPanel(index) {
    setBanner("");
    $("model").selectedIndex = index;
    panels[index].bindControls(drawMaps);
    controls[index].bindControls();
    showMessages([...(metadata.notes ?? []), ...panels[index].metadata.notes]);
    refreshView();
  }

  setTitle(metadata.name);
  bindOverlayControls(metadata, drawMaps);
  $("timeline-section").hidden = !timeline;
  $("gaze-label").hidden = !metadata.gaze;
  $("faces-label").hidden = !panels.some((panel) => panel.metadata.hasFaces);
  $("model-label").hidden = panels.length === 1;
  $("model").append(...panels.map((panel) => new Option(panel.title)));
  $("model").onchange = () => selectPanel($("model").selectedIndex);
  panels.forEach((panel, index) => (panel.figure.onclick = () => selectPanel(index)));
  selectPanel(0);
  player.seekFrame(0);
  new ResizeObserver(() => {
    layOutPanels(panels);
    drawFrames();
    drawMaps();
  }).observe($("panels"));
}

async function showServedClip() {
  try {
    setBanner("Loading the maps. If they have to be predicted first, the terminal shows the progress.");
    showClip(await fetchJson("metadata.json"));
    setBanner("");
    pollHeartbeat();
  } catch (error) {
    setBanner(error.message);
  }
}

// The study page passes this page's directory depth below it in the query parameter `up`.
const directoryDepth = Math.min(Number(new URLSearchParams(location.search).get("up")), 99);
if (directoryDepth > 0) Object.assign($("back"), { href: `${"../".repeat(directoryDepth)}index.html`, hidden: false });

const embeddedMetadata = readEmbeddedMetadata();
if (embeddedMetadata) showClip(embeddedMetadata);
else showServedClip();
