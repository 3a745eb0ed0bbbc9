// The view state. Each panel renders itself from it, and the URL fragment persists it.

const { lines, defaultViews, defaultKind } = JSON.parse($("data").textContent);
const panels = [];  // each has `build`, called when the line or kind changes, and `update`, called on every change
let attention;  // the AttentionMap of the current line and kind

// `query` is the index of the token whose weights are shown; it follows the pointer unless `isPinned`.
// `key` is the index of a key token that is selected for the pinned query, or null.
const view = { line: 0, kind: defaultKind, layer: 1, head: 1, query: 0, isPinned: false, key: null };

const formatHeadName = (layer, head) =>
  head === MEAN_HEAD ? `layer ${layer}, mean of its heads` : `layer ${layer}, head ${head}`;
const validateInteger = (value, min, max, fallback) =>
  Number.isInteger(value) && value >= min && value <= max ? value : fallback;

// Returns the query word with the largest weight on a key word. Special tokens and punctuation are uninformative.
function selectDefaultQuery() {
  const findWordIndices = tokens =>
    tokens.flatMap((token, index) => !token.is_special && /\p{L}/u.test(token.label) ? index : []);
  const keys = findWordIndices(attention.keys);
  const getMaxWeight = query => Math.max(0, ...keys.map(key => attention.getWeight(view.layer, view.head, query, key)));
  const candidates = findWordIndices(attention.queries).map(query => ({ query, weight: getMaxWeight(query) }));
  return selectTopWeights(candidates, 1)[0]?.query ?? 0;
}

// Applies `changes` to the view and renders it. A missing or out-of-range value is replaced by its default.
function updateView(changes) {
  Object.assign(view, changes);
  view.line = validateInteger(view.line, 0, lines.length - 1, 0);
  if (!Object.hasOwn(defaultViews, view.kind)) view.kind = defaultKind;
  const needsRebuild = attention?.line !== lines[view.line] || attention.kind !== view.kind;
  if (needsRebuild) attention = new AttentionMap(lines[view.line], view.kind);
  const { layerCount, headCount, queries, keys } = attention;
  const defaultView = defaultViews[view.kind];
  view.layer = validateInteger(view.layer, 1, layerCount, defaultView.layer);
  if (view.head !== MEAN_HEAD || headCount === 1) {
    view.head = validateInteger(view.head, 1, headCount, defaultView.head);
  }
  view.query = validateInteger(view.query, 0, queries.length - 1, null) ?? selectDefaultQuery();
  view.key = view.isPinned ? validateInteger(view.key, 0, keys.length - 1, null) : null;
  renderPreservingFocus(() => {
    if (needsRebuild) panels.forEach(panel => panel.build());
    panels.forEach(panel => panel.update());
  });
}

// Returns the view as a URL fragment, in which all indices are 1-based.
function serializeView() {
  const { line, kind, layer, head, query, isPinned, key } = view;
  const parameters = new URLSearchParams({ line: line + 1, kind, layer, head });
  if (isPinned) parameters.set("word", query + 1);
  if (key !== null) parameters.set("to", key + 1);
  return `#${parameters}`;
}

// Calls `updateView`, and adds the view to the browser's history, so that Back and a reload restore it.
// Consecutive calls with the same `mergeId` share one entry. A frame adds none to the history of its notebook.
function commitView(changes, mergeId = null) {
  const previousFragment = serializeView();
  updateView(changes);
  const fragment = serializeView();
  if (fragment === previousFragment) return;
  const replacesEntry = window !== window.top || (mergeId !== null && mergeId === history.state);
  history[replacesEntry ? "replaceState" : "pushState"](mergeId, "", location.href.split("#")[0] + fragment);
}

function restoreViewFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const getNumber = name => Number(parameters.get(name));
  updateView({
    line: getNumber("line") - 1,
    kind: parameters.get("kind"),
    layer: getNumber("layer"),
    head: parameters.get("head") === MEAN_HEAD ? MEAN_HEAD : getNumber("head"),
    query: getNumber("word") - 1,
    isPinned: parameters.has("word"),
    key: getNumber("to") - 1,
  });
}
