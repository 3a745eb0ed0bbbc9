// Button groups with a roving tabindex: a group is one Tab stop, and the arrow keys, Home and End select within it.

const getButtons = group => [...group.querySelectorAll("button")];

// `isSelected` is called with the index of each button.
function markSelectedButtons(group, isSelected) {
  const buttons = getButtons(group);
  const selectionMask = buttons.map((_, index) => isSelected(index));
  const tabStopIndex = Math.max(selectionMask.indexOf(true), 0);
  buttons.forEach((button, index) => {
    button.setAttribute("aria-pressed", selectionMask[index]);
    button.tabIndex = index === tabStopIndex ? 0 : -1;
  });
}

// Calls `render`. If that removes or hides the focused element, focuses the first button group of its panel instead.
function renderPreservingFocus(render) {
  const focusedElement = document.activeElement;
  const panel = focusedElement?.closest(".panel");
  render();
  if (panel && focusedElement.getClientRects().length === 0) {
    panel.querySelector("[tabindex='0']").focus({ preventScroll: true });
  }
}

// Returns the horizontally nearest button in the first row of `candidates` that is not the row of `button`.
function findButtonInNextRow(button, candidates) {
  const getRect = element => element.getBoundingClientRect();
  const origin = getRect(button);
  const isInRow = (element, rect) => Math.abs(getRect(element).top - rect.top) < rect.height / 2;
  const getDistance = element => Math.abs(getRect(element).left + getRect(element).right - origin.left - origin.right);
  const otherRows = candidates.filter(element => !isInRow(element, origin));
  const nextRow = otherRows.filter(element => isInRow(element, getRect(otherRows[0])));
  return nextRow.sort((a, b) => getDistance(a) - getDistance(b))[0];
}

// When a button is clicked, or reached with the keyboard, commits the view changes that `getChanges` returns for its
// index. Consecutive key presses in the group share one history entry.
function addSelectionListener(group, getChanges) {
  group.addEventListener("click", event => {
    const index = getButtons(group).indexOf(event.target.closest("button"));
    if (index >= 0) commitView(getChanges(index));
  });
  group.addEventListener("keydown", event => {
    const buttons = getButtons(group);
    const index = buttons.indexOf(event.target);
    const step = group.dir === "rtl" ? -1 : 1;
    const findNextButton = {
      ArrowLeft: () => buttons[index - step],
      ArrowRight: () => buttons[index + step],
      ArrowUp: () => findButtonInNextRow(event.target, buttons.slice(0, index).reverse()),
      ArrowDown: () => findButtonInNextRow(event.target, buttons.slice(index + 1)),
      Home: () => buttons[0],
      End: () => buttons.at(-1),
    }[event.key];
    if (!findNextButton || index < 0 || event.altKey || event.metaKey) return;  // Alt+Left is the browser's Back
    event.preventDefault();
    const nextButton = findNextButton() ?? event.target;
    nextButton.focus();
    commitView(getChanges(buttons.indexOf(nextButton)), group.id);
  });
}
