// The heatmap panel: one head with its axes, its color scale, and the weight under the pointer.

// Sizes in CSS pixels.
const MAX_CELL_SIZE = 32;
const LABEL_HEIGHT = 12;
const MAX_LABEL_WIDTH = 120;
const MIN_HEIGHT_LIMIT = 320;  // the height is limited to the available width, or to this value if that is larger
const SCALE_TICKS = [0, 0.01, 0.1, 0.25, 0.5, 1];
let hoveredCell = null;  // { query, key }
let cellSize = MAX_CELL_SIZE;
let drawnHeadName = "";  // the head on the canvas, or "" if the canvas must be redrawn

// If not all labels fit, renders every `step`-th one, and always the one at `currentIndex`.
function renderAxisLabels(axis, tokens, currentIndex) {
  const step = Math.ceil(LABEL_HEIGHT / cellSize);
  const overlapsCurrent = index => currentIndex !== null && Math.abs(index - currentIndex) < step;
  const isVisible = index => index === currentIndex || (index % step === 0 && !overlapsCurrent(index));
  axis.replaceChildren(...tokens.flatMap((token, index) => {
    if (!isVisible(index)) return [];
    const label = createTokenLabel(token, index === currentIndex ? "current" : "");
    return setAxisPosition(label, (index + 0.5) / tokens.length);
  }));
}

// Fits `axis` to its widest label, in the bold font of the current one.
function setLabelWidth(axis, tokens) {
  const { fontSize, fontFamily } = getComputedStyle(axis);
  const context = Object.assign($("map").getContext("2d"), { font: `600 ${fontSize} ${fontFamily}` });
  const width = Math.max(...tokens.map(token => context.measureText(token.label).width));
  axis.style.setProperty("--label-width", `${Math.min(Math.ceil(width), MAX_LABEL_WIDTH)}px`);
}

function resizeHeatmap() {
  const rowCount = attention.queries.length;
  const columnCount = attention.keys.length;
  const maxWidth = $("plot").clientWidth - $("row-title").offsetWidth - $("row-labels").offsetWidth - 2;
  const maxHeight = Math.max(maxWidth, MIN_HEIGHT_LIMIT);
  cellSize = clamp(Math.min(maxWidth / columnCount, maxHeight / rowCount), 0.1, MAX_CELL_SIZE);
  $("plot").style.setProperty("--width", `${columnCount * cellSize}px`);
  $("plot").style.setProperty("--height", `${rowCount * cellSize}px`);
  drawnHeadName = "";
}

function renderHeatmap() {
  const { layer, head } = view;
  const { queries, keys } = attention;
  const headName = formatHeadName(layer, head);
  if (drawnHeadName !== headName) {
    drawHeatmap($("map"), attention, layer, head, Math.max(queries.length, keys.length) * cellSize);
    drawnHeadName = headName;
  }
  $("map-title").textContent = headName[0].toUpperCase() + headName.slice(1);
  setAxisPosition($("row"), view.query / queries.length, 1 / queries.length);
  setAxisPosition($("column"), view.key / keys.length, 1 / keys.length).hidden = view.key === null;

  const { query, key } = hoveredCell ?? view;
  renderAxisLabels($("row-labels"), queries, query);
  renderAxisLabels($("column-labels"), keys, key);
  if (key === null) {
    $("cell").replaceChildren();
    return;
  }
  const maskReason = attention.getMaskReason(query, key);
  const value = maskReason ? `masked, as ${maskReason}` : formatPercent(attention.getWeight(layer, head, query, key));
  $("cell").replaceChildren(
    createTokenLabel(queries[query]), " → ", createTokenLabel(keys[key]), ": ", createElement("b", {}, value));
}

function getPointerCell(event) {
  const rect = $("map").getBoundingClientRect();
  const toIndex = (fraction, tokens) => clamp(Math.floor(fraction * tokens.length), 0, tokens.length - 1);
  return {
    query: toIndex((event.clientY - rect.top) / rect.height, attention.queries),
    key: toIndex((event.clientX - rect.left) / rect.width, attention.keys),
  };
}

$("map").onpointermove = event => {
  if (event.pointerType === "touch") return;
  hoveredCell = getPointerCell(event);
  if (view.isPinned || hoveredCell.query === view.query) renderHeatmap();
  else updateView({ query: hoveredCell.query });
};
$("map").onpointerleave = () => {
  hoveredCell = null;
  renderHeatmap();
};
$("map").onclick = event => commitView({ ...getPointerCell(event), isPinned: true });
// The title is observed because it has the panel's width, and its height does not change when the heatmap is resized.
new ResizeObserver(() => {
  resizeHeatmap();
  renderHeatmap();
}).observe($("map-title").parentNode);

$("scale").style.background = `linear-gradient(to right, rgb(${computeColor(0)}), rgb(${computeColor(1)}))`;
$("scale").append(...SCALE_TICKS.map(weight =>
  setAxisPosition(createElement("span", {}, `${100 * weight}%`), Math.sqrt(weight))));

panels.push({
  build() {
    const isCross = attention.kind === "cross";
    $("row-title").textContent = isCross ? "from the translation" : "from this word (query)";
    $("column-title").textContent = isCross ? "to the source" : "to this word (key)";
    $("mask-legend").hidden = !attention.hasMask;
    hoveredCell = null;
    setLabelWidth($("row-labels"), attention.queries);
    setLabelWidth($("column-labels"), attention.keys);
    resizeHeatmap();
  },
  update: renderHeatmap,
});
