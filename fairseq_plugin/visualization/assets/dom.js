// DOM and arithmetic helpers. Strings are inserted as text, never as markup.

const $ = id => document.getElementById(id);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// <bdi> isolates the writing direction of the token from that of the surrounding text.
const createTokenLabel = (token, className = "") => createElement("bdi", { className }, token.label);

// Sets the CSS variables that position an element along an axis. `offset` and `size` are fractions of its length.
function setAxisPosition(element, offset, size = 0) {
  element.style.setProperty("--offset", `${100 * offset}%`);
  element.style.setProperty("--size", `${100 * size}%`);
  return element;
}

// Returns [1, ..., count].
const createRange = count => Array.from({ length: count }, (_, index) => index + 1);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
