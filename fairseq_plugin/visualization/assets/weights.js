// The weights of one kind of attention in one line. Layers and heads are 1-based, and token indices are 0-based.

const QUANTIZED_MAX = 0xffff;  // each weight is stored as its square root, in 16-bit fixed point
const MEAN_HEAD = "mean";  // the value of `head` that selects the mean of a layer's heads

function decodeBase64(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const binaryString = atob(base64);
  const bytes = new Uint8Array(binaryString.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binaryString.charCodeAt(index);
  return bytes;
}

// Returns the text that the queries come from, as the id of its element.
const getQuerySide = (line, kind) => line.translation === null || kind === "encoder" ? "source" : "translation";

class AttentionMap {
  constructor(line, kind) {
    const { weightsId, layerCount, headCount, queries, keys } = line.maps[kind];
    Object.assign(this, { line, kind, layerCount, headCount, queries, keys });
    this.quantized = new Uint16Array(decodeBase64($(weightsId).textContent).buffer);
    this.meanCache = new Map();  // by layer
    this.allHeads = createRange(layerCount).flatMap(layer => createRange(headCount).map(head => ({ layer, head })));
  }

  // Returns the quantized square roots of one head's weights, as row-major [queries, keys].
  getQuantized(layer, head) {
    if (head === MEAN_HEAD) return this.getQuantizedMean(layer);
    const size = this.queries.length * this.keys.length;
    const start = ((layer - 1) * this.headCount + head - 1) * size;
    return this.quantized.subarray(start, start + size);
  }

  getQuantizedMean(layer) {
    if (!this.meanCache.has(layer)) {
      const heads = createRange(this.headCount).map(head => this.getQuantized(layer, head));
      const computeMeanSquare = index => heads.reduce((sum, values) => sum + values[index] ** 2, 0) / this.headCount;
      this.meanCache.set(layer, heads[0].map((_, index) => Math.round(Math.sqrt(computeMeanSquare(index)))));
    }
    return this.meanCache.get(layer);
  }

  getWeight(layer, head, query, key) {
    return (this.getQuantized(layer, head)[query * this.keys.length + key] / QUANTIZED_MAX) ** 2;
  }

  getWeightsByHead(query, key) {
    return this.allHeads.map(({ layer, head }) => ({ layer, head, weight: this.getWeight(layer, head, query, key) }));
  }

  // Returns why `query` cannot attend to `key`, or "" if it can.
  getMaskReason(query, key) {
    if (this.queries[query].sentence_index !== this.keys[key].sentence_index) return "it is in another sentence";
    return this.kind === "decoder" && key > query ? "it comes later" : "";
  }

  get hasMask() {
    return this.getMaskReason(0, this.keys.length - 1) !== "";
  }
}

// Returns the `count` items with the largest positive weights, in descending order.
const selectTopWeights = (items, count) =>
  items.filter(item => item.weight > 0).sort((a, b) => b.weight - a.weight).slice(0, count);
