// The head grid panel: a thumbnail of each head or, if a query and a key are selected, the weight between them.

const TOP_HEAD_COUNT = 5;
const MIN_THUMBNAIL_SIZE = 24;  // CSS pixels
let topHeads = [];

// Formats a percentage in at most three characters, which is the width of a grid cell.
const formatShortPercent = weight => weight < 0.0005 ? "·" : (100 * weight).toFixed(weight < 0.0995 ? 1 : 0);

function buildHeadGrid() {
  const heads = createRange(attention.headCount);
  const layers = createRange(attention.layerCount);
  const createHeader = (scope, number) => createElement("th", { scope }, number);
  const createCell = (layer, head) => {
    const children = [createElement("canvas", {}), createElement("span", {})];
    return createElement("td", {}, createElement("button", { title: formatHeadName(layer, head) }, ...children));
  };
  const createRow = layer =>
    createElement("tr", {}, createHeader("row", layer), ...heads.map(head => createCell(layer, head)));
  $("heads").style.setProperty("--head-count", attention.headCount);
  $("heads").replaceChildren(
    createElement("tr", {}, createElement("td", {}), ...heads.map(head => createHeader("col", head))),
    ...layers.map(createRow),
  );
  const buttons = getButtons($("heads"));
  const thumbnailSize = Math.max(buttons[0].clientWidth, MIN_THUMBNAIL_SIZE);
  attention.allHeads.forEach(({ layer, head }, index) =>
    drawHeatmap(buttons[index].firstChild, attention, layer, head, thumbnailSize));
}

// `headWeights` has a { layer, head, weight } for each head, or is empty.
function renderHeadWeights(headWeights) {
  getButtons($("heads")).forEach((button, index) => {
    const weight = headWeights[index]?.weight ?? null;
    applyWeightColor(button, weight).classList.toggle("hatched", weight === null);
    button.lastChild.textContent = weight === null ? "" : formatShortPercent(weight);
    button.ariaLabel = weight === null ? button.title : `${button.title}: ${formatPercent(weight)}`;
  });
  const newTopHeads = selectTopWeights(headWeights, TOP_HEAD_COUNT);
  if (JSON.stringify(newTopHeads) === JSON.stringify(topHeads)) return;  // replacing the buttons would lose the focus
  topHeads = newTopHeads;
  $("top-heads").replaceChildren(...topHeads.map(({ layer, head, weight }) => {
    const percentage = createElement("b", {}, formatPercent(weight));
    return applyWeightColor(createElement("button", {}, `${formatHeadName(layer, head)} `, percentage), weight);
  }));
}

function getGridHint(maskReason) {
  if (view.key === null) return "To find those that link two words, hold one, then click the other among its weights.";
  if (maskReason) return `No head links them: the second is masked, as ${maskReason}.`;
  return "Weights are in percent. The strongest are:";
}

addSelectionListener($("heads"), index => attention.allHeads[index]);
addSelectionListener($("top-heads"), index => ({ layer: topHeads[index].layer, head: topHeads[index].head }));
$("unlink").onclick = () => commitView({ key: null });

panels.push({
  build: buildHeadGrid,
  update() {
    const { query, key } = view;
    const isLinked = key !== null;
    const maskReason = isLinked ? attention.getMaskReason(query, key) : "";
    if (isLinked) {
      const queryLabel = createTokenLabel(attention.queries[query], "query");
      const keyLabel = createTokenLabel(attention.keys[key], "key");
      $("heads-title").replaceChildren("Heads that link ", queryLabel, " to ", keyLabel);
    } else {
      $("heads-title").replaceChildren("All heads");
    }
    $("heads-hint").textContent = getGridHint(maskReason);
    $("unlink").hidden = !isLinked;
    $("heads").classList.toggle("linked", isLinked);
    renderHeadWeights(isLinked && !maskReason ? attention.getWeightsByHead(query, key) : []);
    const isInView = ({ layer, head }) => layer === view.layer && [head, MEAN_HEAD].includes(view.head);
    markSelectedButtons($("heads"), index => isInView(attention.allHeads[index]));
    markSelectedButtons($("top-heads"), index => view.head !== MEAN_HEAD && isInView(topHeads[index]));
  },
});
