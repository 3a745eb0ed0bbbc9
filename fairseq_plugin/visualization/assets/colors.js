// Renders weights as percentages, colors and pixels. Color follows the square root, so that small weights are visible.

const MAX_WEIGHT_RGB = [12, 66, 168];

// Interpolates from white at `intensity` 0 to MAX_WEIGHT_RGB at 1.
const computeColor = intensity => MAX_WEIGHT_RGB.map(channel => Math.round(255 + (channel - 255) * intensity));
const COLOR_TABLE = Array.from({ length: 256 }, (_, level) => computeColor(level / 255));

// Formats with two significant digits, down to 0.001%.
function formatPercent(weight) {
  if (weight < 1e-5) return "≈0";
  const value = Number((100 * weight).toPrecision(2));
  return `${value.toFixed(clamp(1 - Math.floor(Math.log10(value)), 0, 3))}%`;
}

function computeLuminance(color) {
  const [red, green, blue] = color.map(channel => ((channel / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

// Sets the background and text colors of `element`, or clears them if `weight` is null.
// Black and white text have the same contrast ratio, 4.58:1, at a luminance of 0.179.
function applyWeightColor(element, weight) {
  const color = weight === null ? null : computeColor(Math.sqrt(weight));
  element.style.backgroundColor = color ? `rgb(${color})` : "";
  element.style.color = color ? (computeLuminance(color) > 0.179 ? "#000" : "#fff") : "";
  return element;
}

// Draws one head in at most `maxSize` CSS pixels per side. Downsampling uses max pooling, so that no large weight
// disappears. Masked cells are transparent.
function drawHeatmap(canvas, attention, layer, head, maxSize) {
  const rowCount = attention.queries.length;
  const columnCount = attention.keys.length;
  const values = attention.getQuantized(layer, head);
  const maxPixelCount = Math.floor(maxSize * devicePixelRatio);
  const width = clamp(maxPixelCount, 1, columnCount);
  const height = clamp(maxPixelCount, 1, rowCount);
  const pixelColumns = Uint16Array.from(attention.keys, (_, key) => key * width / columnCount);
  const pooled = new Uint16Array(width * height);
  for (let query = 0, index = 0; query < rowCount; query++) {
    const rowStart = Math.floor(query * height / rowCount) * width;
    for (let key = 0; key < columnCount; key++, index++) {
      const pixelIndex = rowStart + pixelColumns[key];
      if (values[index] > pooled[pixelIndex]) pooled[pixelIndex] = values[index];
    }
  }
  const image = new ImageData(width, height);
  pooled.forEach((value, pixelIndex) => {
    const x = pixelIndex % width;
    const y = (pixelIndex - x) / width;
    const query = Math.floor(y * rowCount / height);
    const key = Math.floor(x * columnCount / width);
    if (!value && attention.getMaskReason(query, key)) return;
    image.data.set(COLOR_TABLE[value >> 8], 4 * pixelIndex);
    image.data[4 * pixelIndex + 3] = 255;
  });
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}
