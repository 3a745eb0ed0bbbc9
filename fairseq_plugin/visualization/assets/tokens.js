// The token panel: the selectable query tokens, and the weights of the current query on each key token.

const TOP_KEY_COUNT = 3;

// `textElement` shows the text that `tokens` come from, and determines their writing direction.
// Each button also gets an empty child element for each of `extraTags`.
function renderTokenList(list, tokens, textElement, ...extraTags) {
  const words = [];
  for (const token of tokens) {
    const label = createElement("span", { dir: "auto" }, token.label);
    const extraElements = extraTags.map(tag => createElement(tag, { dir: "ltr" }));
    const button = createElement("button", { className: "token" }, label, ...extraElements);
    button.classList.toggle("special", token.is_special);
    button.classList.toggle("replaced", token.surrogate !== "");
    if (token.surrogate) label.title = `The model has “${token.surrogate}” in its place`;
    if (!token.continues_word) words.push(createElement("span", { className: "word" }));
    words.at(-1).append(button);
  }
  list.replaceChildren(...words);
  list.dir = getComputedStyle(textElement).direction;
}

// Scrolls only `list`; scrollIntoView would scroll the page too.
function scrollToButton(list, button) {
  const margin = 4;
  const bottom = button.offsetTop + button.offsetHeight + margin;
  list.scrollTop = clamp(list.scrollTop, bottom - list.clientHeight, button.offsetTop - margin);
}

function renderKeyWeights() {
  const { layer, head, query } = view;
  const keys = attention.keys.map((token, key) => ({ token, weight: attention.getWeight(layer, head, query, key) }));
  getButtons($("keys")).forEach((button, key) => {
    const { weight } = keys[key];
    const maskReason = attention.getMaskReason(query, key);
    applyWeightColor(button, maskReason ? null : weight).classList.toggle("hatched", maskReason !== "");
    button.lastChild.textContent = maskReason ? "masked" : formatPercent(weight);
    button.title = maskReason ? `Masked: ${maskReason}` : weight.toFixed(4);
  });
  $("query-title").replaceChildren(createTokenLabel(attention.queries[query], "query"), " attends to");
  $("head-name").textContent = formatHeadName(layer, head);
  const summary = view.key === null
    ? selectTopWeights(keys, TOP_KEY_COUNT).map(createWeightBadge)
    : createLinkSummary(keys[view.key]);
  $("top-keys").replaceChildren(...summary);
}

function createWeightBadge({ token, weight }) {
  const badge = createElement("li", {}, createTokenLabel(token), " ", createElement("b", {}, formatPercent(weight)));
  return applyWeightColor(badge, weight);
}

// The summary names the top head too, because on a phone the head grid is off-screen.
function createLinkSummary({ token, weight }) {
  const { query, key } = view;
  if (attention.getMaskReason(query, key)) {
    return [createElement("li", { className: "hatched" }, createTokenLabel(token), " is masked")];
  }
  const hints = selectTopWeights(attention.getWeightsByHead(query, key), 1).map(topHead => {
    const text = `most in ${formatHeadName(topHead.layer, topHead.head)}: ${formatPercent(topHead.weight)}`;
    return createElement("li", { className: "hint" }, text);
  });
  return [createWeightBadge({ token, weight }), ...hints];
}

addSelectionListener($("queries"), query => ({ query, isPinned: true, key: query === view.query ? view.key : null }));
addSelectionListener($("keys"), key => ({ key, isPinned: true }));

$("queries").onpointermove = event => {
  const query = getButtons($("queries")).indexOf(event.target.closest("button"));
  if (!view.isPinned && event.pointerType !== "touch" && query >= 0 && query !== view.query) updateView({ query });
};
$("unpin").onclick = () => commitView({ isPinned: false, key: null });

panels.push({
  build() {
    const queryText = $(getQuerySide(attention.line, attention.kind));
    const keyText = attention.kind === "cross" ? $("source") : queryText;
    renderTokenList($("queries"), attention.queries, queryText);
    renderTokenList($("keys"), attention.keys, keyText, "small");
  },
  update() {
    $("prompt").textContent = view.isPinned ? "This word is held" : "Point at a word, or click to hold it";
    $("unpin").hidden = !view.isPinned;
    $("queries").classList.toggle("pinned", view.isPinned);
    markSelectedButtons($("queries"), query => query === view.query);
    markSelectedButtons($("keys"), key => key === view.key);
    renderKeyWeights();
    if (view.isPinned || !$("queries").matches(":hover")) {
      scrollToButton($("queries"), getButtons($("queries"))[view.query]);
    }
  },
});
