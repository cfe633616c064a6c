// The study page: a table with one summary per clip and model. A served page loads summaries only for visible rows.
const ROWS_PER_PAGE = 100;

const study = readEmbeddedMetadata();
const rowsByClip = new Map();
let rowLimit = ROWS_PER_PAGE;
let visibleClips = [];
let isLoading = false;

function formatDuration({ frames, seconds }) {
  return frames === 1 ? "image" : `${seconds.toFixed(1)} s, ${frames} frames`;
}

function formatScores(scores) {
  return Object.entries(scores ?? {}).map(([metric, value]) => `${metric} ${value.toFixed(2)}`);
}

function wrapInLink(clip, content) {
  if (!clip.link) return content;
  const directoryDepth = clip.link.split("/").filter((segment) => segment !== ".").length - 1;
  return createElement("a", { href: `${clip.link}?up=${directoryDepth}` }, content);
}

function createSummaryCell(clip, summary) {
  if (!summary || summary.error) return createElement("td", {}, createElement("small", {}, summary?.error ?? "no result"));
  const alt = `${clip.name} with the heatmap of ${summary.model}`;
  const thumbnail = summary.thumbnail
    ? wrapInLink(clip, createElement("img", { src: summary.thumbnail, alt, loading: "lazy" }))
    : createElement("small", {}, "No report. Open the result with avsal view.");
  const scores = formatScores(summary.scores).map((text) => createElement("div", { className: "score" }, text));
  const model = createElement("small", {}, [summary.model, ...(summary.overrides ?? [])].join(" "));
  const details = createElement("div", {}, ...scores, model, createElement("small", {}, formatDuration(summary)));
  return createElement("td", {}, createElement("div", { className: "summary" }, thumbnail, details));
}

function getRow(clip) {
  if (!rowsByClip.has(clip)) {
    const name = createElement("th", { scope: "row" }, wrapInLink(clip, clip.name));
    const placeholder = createElement("td", { colSpan: study.columns.length }, createElement("small", {}, clip.error ?? "Loading"));
    const cells = clip.summaries?.map((summary) => createSummaryCell(clip, summary)) ?? [placeholder];
    rowsByClip.set(clip, createElement("tr", {}, name, ...cells));
  }
  return rowsByClip.get(clip);
}

function createColumnHeader(label, columnIndex, clips) {
  const summaries = clips.map((clip) => clip.summaries?.[columnIndex]).filter((summary) => summary?.model);
  const scored = summaries.filter((summary) => summary.scores);
  const computeMean = (metric) => scored.reduce((total, summary) => total + summary.scores[metric], 0) / scored.length;
  const means = Object.fromEntries(Object.keys(scored[0]?.scores ?? {}).map((metric) => [metric, computeMean(metric)]));
  const models = [...new Set(summaries.map((summary) => [summary.model, formatOverrides(summary)].filter(Boolean).join(", ")))];
  const hasMean = scored.length > 0 && models.length === 1;
  const lines = [models.slice(0, 3).join("; "), hasMean ? `Mean of ${scored.length}: ${formatScores(means).join(", ")}` : ""];
  return createElement("th", { scope: "col" }, label || "Result", ...lines.map((line) => createElement("small", {}, line)));
}

// The sort option is "<column index> <sign>". Sign 0 keeps the order by name; otherwise the key is that column's NSS.
function sortClips(clips) {
  const [columnIndex, sign] = $("sort").value.split(" ").map(Number);
  const getSortKey = (clip) => sign * (clip.summaries?.[columnIndex]?.scores?.NSS ?? sign * Number.MAX_VALUE);
  return sign ? clips.toSorted((a, b) => Math.sign(getSortKey(a) - getSortKey(b))) : clips;
}

function renderTable() {
  const filterText = $("filter").value.toLowerCase();
  const clips = sortClips(study.clips.filter((clip) => clip.name.toLowerCase().includes(filterText)));
  visibleClips = clips.slice(0, rowLimit);
  const headers = study.columns.map((label, index) => createColumnHeader(label, index, clips));
  $("columns").replaceChildren(createElement("th", {}, "Clip"), ...headers);
  // Reinserting a row whose index is unchanged would cancel a click on it while summaries are loading.
  visibleClips.map(getRow).forEach((row, index) => {
    if ($("rows").children[index] !== row) $("rows").insertBefore(row, $("rows").children[index] ?? null);
  });
  while ($("rows").children.length > visibleClips.length) $("rows").lastChild.remove();
  $("count").textContent = `${visibleClips.length} of ${study.clips.length} shown`;
  $("more").hidden = clips.length <= rowLimit;
  const hasScores = study.clips.some((clip) => clip.summaries?.some((summary) => summary?.scores));
  $("sort-label").hidden = $("scores-help").hidden = !hasScores;
  loadNextSummaries();
}

async function loadNextSummaries() {
  const clip = visibleClips.find(({ summaries, error }) => !summaries && !error);
  if (isLoading || !clip) return;
  isLoading = true;
  try {
    clip.summaries = await fetchJson(clip.summariesUrl);
  } catch (error) {
    if (error.message === SERVER_STOPPED_MESSAGE) return setBanner(SERVER_STOPPED_MESSAGE);
    clip.error = error.message;
  }
  const placeholderRow = getRow(clip);
  rowsByClip.delete(clip);
  placeholderRow.replaceWith(getRow(clip));
  isLoading = false;
  renderTable();
}

setTitle(study.name);
$("sort").append(new Option("name", "0 0"));
study.columns.forEach((label, index) => {
  const score = `NSS ${label && `of ${label}`}`.trim();
  $("sort").append(new Option(`${score}, best first`, `${index} -1`), new Option(`${score}, worst first`, `${index} 1`));
});
$("filter").oninput = $("sort").onchange = renderTable;
$("more").onclick = () => {
  rowLimit += ROWS_PER_PAGE;
  renderTable();
};
renderTable();
if (study.clips.some((clip) => clip.summariesUrl)) pollHeartbeat();
