// Helpers for all pages. The pages only render: Python computes the maps, points, weights and scores.
const $ = (id) => document.getElementById(id);
const TIME_TOLERANCE_S = 2e-4; // Timestamps arrive rounded to four decimals.
const HEARTBEAT_INTERVAL_S = 1.5;
const SERVER_STOPPED_MESSAGE = "The server has stopped, so no more data can be loaded. Run the command again.";

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function setTitle(name) {
  document.title = $("name").textContent = name;
}

// Shows `message` at the top of the page. An empty string hides the banner.
function setBanner(message) {
  $("banner").textContent = message;
  $("banner").hidden = !message;
}

async function fetchJson(url) {
  const response = await fetch(url).catch(() => Promise.reject(new Error(SERVER_STOPPED_MESSAGE)));
  if (response.ok) return response.json();
  throw new Error(response.status === 400 ? await response.json() : `${url} was not found.`);
}

function sleep(seconds) {
  return new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
}

async function pollHeartbeat() {
  for (;;) {
    await fetchJson("heartbeat.json").catch((error) => setBanner(error.message));
    await sleep(HEARTBEAT_INTERVAL_S);
  }
}

// Returns null if the page has to fetch its metadata from the server.
function readEmbeddedMetadata() {
  return JSON.parse($("metadata").textContent);
}

function formatOverrides({ overrides }) {
  if (!overrides) return "";
  return overrides.length ? overrides.join(" ") : "no overrides";
}

// Returns the index of the last element of the sorted `times` that is <= `time`, or 0 if there is none.
function findTimeIndex(times, time) {
  let low = 0;
  let high = times.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (times[middle] <= time + TIME_TOLERANCE_S) low = middle;
    else high = middle;
  }
  return low;
}

// Clears `canvas`, and returns [context, width, height] in CSS pixels.
function resetCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return [context, width, height];
}
