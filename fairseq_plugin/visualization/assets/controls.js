// The line, kind, layer and head menus, and the text of the current line.

const KIND_NAMES = { encoder: "encoder self-attention", decoder: "masked decoder attention", cross: "cross-attention" };
const MAX_OPTION_LENGTH = 80;  // characters
const NO_TOKEN_SELECTION = { query: null, isPinned: false, key: null };
const savedSelections = new Map();  // by line and kind: the token selection when the Kind menu left that kind

// Each of `options` is [value] or [value, label].
function setOptions(id, options) {
  $(id).replaceChildren(...options.map(([value, label = value]) => new Option(label, value)));
}

function renderLineText({ spans, translation }) {
  const renderSpan = ({ text, kind }) => kind === "read" ? text : createElement("mark", { className: kind }, text);
  $("source").replaceChildren(...spans.map(renderSpan));
  $("source").previousElementSibling.textContent = translation === null ? "Text" : "Source";
  $("translation").textContent = translation;
  $("translation").parentNode.hidden = translation === null;
  $("span-legend").hidden = spans.every(span => span.kind === "read");
  for (const mark of $("span-legend").querySelectorAll("mark")) {
    mark.hidden = !spans.some(span => span.kind === mark.className);
  }
}

// Returns the index of the pinned token among the queries of `kind`, or -1. Decoder queries are offset by a start
// symbol, so the token is matched by its sentence, its label and its occurrence number.
function findPinnedQuery(kind) {
  const { line, queries } = attention;
  if (!view.isPinned || getQuerySide(line, kind) !== getQuerySide(line, view.kind)) return -1;
  const { label, sentence_index } = queries[view.query];
  const findOccurrences = tokens =>
    tokens.flatMap((token, index) => token.label === label && token.sentence_index === sentence_index ? index : []);
  return findOccurrences(line.maps[kind].queries)[findOccurrences(queries).indexOf(view.query)] ?? -1;
}

// Retains the layer, the head and the pinned token. A kind that lacks that token gets its own last selection.
function changeKind(kind) {
  savedSelections.set(`${view.line}/${view.kind}`, { query: view.query, isPinned: view.isPinned, key: view.key });
  const savedSelection = savedSelections.get(`${view.line}/${kind}`) ?? NO_TOKEN_SELECTION;
  const query = findPinnedQuery(kind);
  const key = query === savedSelection.query ? savedSelection.key : null;
  commitView({ kind, ...(query < 0 ? savedSelection : { query, key }) });
}

const truncateLineText = line => [...line.spans.map(span => span.text).join("")].slice(0, MAX_OPTION_LENGTH).join("");

setOptions("line", lines.map((line, index) => [index, `${line.number}. ${truncateLineText(line)}`]));
setOptions("kind", Object.keys(defaultViews).map(kind => [kind, KIND_NAMES[kind]]));
$("line-control").hidden = lines.length === 1;

$("line").onchange = () => commitView({ line: Number($("line").value), ...NO_TOKEN_SELECTION });
$("kind").onchange = () => changeKind($("kind").value);
$("layer").onchange = () => commitView({ layer: Number($("layer").value) });
$("head").onchange = () => commitView({ head: Number($("head").value) || MEAN_HEAD });

panels.push({
  build() {
    const heads = createRange(attention.headCount);
    if (attention.headCount > 1) heads.push(MEAN_HEAD);
    setOptions("layer", createRange(attention.layerCount).map(layer => [layer]));
    setOptions("head", heads.map(head => [head]));
    renderLineText(attention.line);
  },
  update() {
    for (const name of ["line", "kind", "layer", "head"]) $(name).value = view[name];
  },
});
