"""Times one inference job through one library's Python API, in a separate process.

Usage: python timed_job.py LIBRARY MODEL INPUT OPTIONS_AS_JSON
Prints JSON with the "seconds" from raw text to results, and those "outputs". An untimed warm-up comes first, since
some libraries prepack their weights when they load and others at the first call.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from pathlib import Path

WARMUP_LINE_COUNT = 8

type Job = Callable[[list[str]], Sequence[object]]


def build_plugin_job(
    path: str, method: str, fast: bool = False, unbatched: bool = False, device: str | None = None, **options: object
) -> Job:
    """Calls the loaded model's `method` with `options`; once per line if `unbatched`."""
    import fairseq_plugin

    predict = partial(getattr(fairseq_plugin.load(path, device, fast), method), **options)
    return (lambda lines: list(map(predict, lines))) if unbatched else predict


def build_ctranslate2_job(
    path: str,
    worker_count: int,
    thread_count: int,
    compute_type: str,
    prefix: str = "",
    unbatched: bool = False,
    **options: object,
) -> Job:
    """`prefix` is T5's task prefix. With one, the input also ends in </s>, as CTranslate2's T5 conversion expects."""
    import ctranslate2
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(f"{path}/sentencepiece.model")
    translator = ctranslate2.Translator(
        path, compute_type=compute_type, inter_threads=worker_count, intra_threads=thread_count
    )

    def translate_lines(lines: list[str]) -> list[str]:
        pieces = tokenizer.encode([prefix + line for line in lines], out_type=str, add_eos=bool(prefix))
        return [tokenizer.decode(result.hypotheses[0]) for result in translator.translate_batch(pieces, **options)]

    return (lambda lines: [translate_lines([line])[0] for line in lines]) if unbatched else translate_lines


def argsort_by_length(sequences: list[list[int]]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: len(sequences[index]))


def build_onnx_runtime_job(path: str, worker_count: int, thread_count: int, batch_size: int) -> Job:
    """Runs a classifier that was exported as one graph, on length-sorted batches."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{path}/tokenizer.json")
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(f"{path}/int8.onnx", session_options)
    labels = json.loads(Path(path, "config.json").read_text())["id2label"]

    def classify_batch(batch: tuple[list[int], ...]) -> list[int]:
        ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
        logits = session.run(None, {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})[0]
        return logits.argmax(1).tolist()

    def classify_lines(lines: list[str]) -> list[str]:
        ids = [encoding.ids for encoding in tokenizer.encode_batch(lines)]
        order = argsort_by_length(ids)
        batches = batched((ids[index] for index in order), batch_size, strict=False)
        with ThreadPoolExecutor(worker_count) as pool:
            class_ids = dict(zip(order, chain.from_iterable(pool.map(classify_batch, batches)), strict=True))
        return [labels[str(class_ids[index])] for index in range(len(lines))]

    return classify_lines


def build_transformers_job(path: str, batch_size: int, method: str = "classify", dtype: str = "float32") -> Job:
    """Runs length-sorted batches. "tag" labels each word by its first piece; "embed" gives an L2-normalized mean."""
    import torch
    import transformers

    class_suffix = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification", "embed": ""}[method]
    model = getattr(transformers, f"AutoModel{class_suffix}").from_pretrained(path, dtype=getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    labels = model.config.id2label

    def predict_batch(lines: list[str]) -> Sequence[object]:
        texts = [line.split() for line in lines] if method == "tag" else lines
        batch = tokenizer(texts, is_split_into_words=method == "tag", padding=True, return_tensors="pt")
        output = model(**batch)[0]
        if method == "embed":
            sums = (output * batch.attention_mask[..., None]).sum(1)
            return list(torch.nn.functional.normalize(sums.float()).numpy())
        if method == "classify":
            return [labels[class_id] for class_id in output.argmax(1).tolist()]
        tags = []
        for row_index, class_ids in enumerate(output.argmax(2).tolist()):
            word_ids = batch.word_ids(row_index)
            word_starts = [
                index for index, word_id in enumerate(word_ids) if word_id not in (None, word_ids[index - 1])
            ]
            tags.append([labels[class_ids[index]] for index in word_starts])
        return tags

    @torch.inference_mode()
    def predict_lines(lines: list[str]) -> list[object]:
        outputs: dict[int, object] = {}
        for indices in batched(argsort_by_length(tokenizer(lines).input_ids), batch_size, strict=False):
            outputs.update(zip(indices, predict_batch([lines[index] for index in indices]), strict=True))
        return [outputs[index] for index in range(len(lines))]

    return predict_lines


JOB_BUILDERS: dict[str, Callable[..., Job]] = {
    "plugin": build_plugin_job,
    "ctranslate2": build_ctranslate2_job,
    "onnx_runtime": build_onnx_runtime_job,
    "transformers": build_transformers_job,
}


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    library, model_path, input_path, options_json = sys.argv[1:]
    options = json.loads(options_json)
    job = JOB_BUILDERS[library](model_path, **options)
    lines = Path(input_path).read_text(encoding="utf-8").rstrip("\n").split("\n")
    job(lines[: 1 if options.get("unbatched") else WARMUP_LINE_COUNT])
    start_time = time.perf_counter()
    outputs = job(lines)
    seconds = time.perf_counter() - start_time
    print(json.dumps({"seconds": seconds, "outputs": outputs}, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main()
