"""The main loop of fairseq-interactive under a notes_ task.

Upstream fairseq's loop strips each line, and prints only text that it can rebuild from token ids. This loop prints the
same kinds of line, with the pipeline's postprocessed text in the D- lines.
"""

import ast
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from fairseq import checkpoint_utils, tasks, utils
from fairseq.data import encoders
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.pipelines.lines import process_lines, process_stream
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger("fairseq_cli.interactive")


class InteractiveResult(NamedTuple):
    source: list[int]  # the model's input ids
    nbest: list[tuple[str, Hypothesis]]  # (output text, hypothesis), best first
    constraints: Sequence[list[int]] = ()


InteractiveHandler = Callable[[list[str], BatchOptions], list[InteractiveResult]]


def _load_task_and_models(cfg: DictConfig) -> tuple[FairseqTask, list[BaseFairseqModel]]:
    if not cfg.common_eval.path:
        raise InputError("--path is required; pass the checkpoint to load")
    task = tasks.setup_task(cfg.task)
    logger.info("loading model(s) from %s", cfg.common_eval.path)
    models, _ = checkpoint_utils.load_model_ensemble(
        utils.split_paths(cfg.common_eval.path),
        ast.literal_eval(cfg.common_eval.model_overrides),
        task,
        suffix=cfg.checkpoint.checkpoint_suffix,
    )
    device = "cuda" if torch.cuda.is_available() and not cfg.common.cpu else "cpu"
    for model in models:
        model.to(device, torch.float16 if cfg.common.fp16 else None)
        model.prepare_for_inference_(cfg)
    return task, models


def run_interactive(cfg: DictConfig) -> None:
    """Replaces `fairseq_cli.interactive.main`."""
    start_time = time.time()
    if not cfg.generation.no_seed_provided:
        np.random.seed(cfg.common.seed)
        utils.set_torch_seed(cfg.common.seed)
    task, models = _load_task_and_models(cfg)
    post_process_symbol = cfg.common_eval.post_process
    tokenizer = encoders.build_tokenizer(cfg.tokenizer)
    bpe_adapter = task.build_bpe_adapter(tokenizer, encoders.build_bpe(cfg.bpe), post_process_symbol)
    handler = task.build_interactive_handler(models, cfg.generation, bpe_adapter)
    batch_size = cfg.dataset.batch_size
    inference_seconds = 0.0
    seconds_per_line = 0.0

    def process_buffer(lines: list[str]) -> list[InteractiveResult]:
        nonlocal inference_seconds, seconds_per_line
        buffer_start_time = time.time()
        results = process_lines(lines, handler, batch_size)
        elapsed_seconds = time.time() - buffer_start_time
        inference_seconds += elapsed_seconds
        seconds_per_line = elapsed_seconds / len(lines)
        return results

    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info("Type the input sentence and press return:")
    input_path = None if cfg.interactive.input == "-" else cfg.interactive.input
    line_index = 0
    for results in process_stream(input_path, cfg.task.encoding, process_buffer, cfg.interactive.buffer_size):
        for result in results:
            for tag, text in _format_result(result, task, post_process_symbol, seconds_per_line):
                print(f"{tag}-{line_index}\t{text}")
            line_index += 1
        sys.stdout.flush()
    logger.info("Total time: %.3f seconds; translation time: %.3f", time.time() - start_time, inference_seconds)


def _format_result(
    result: InteractiveResult, task: FairseqTask, post_process_symbol: str | None, seconds: float
) -> Iterator[tuple[str, str]]:
    """Yields the tag ("S", "H", "D", ...) and the text of each output line."""
    yield "S", task.source_dictionary.string(result.source, post_process_symbol)
    yield "W", f"{seconds:.3f}\tseconds"
    for phrase_ids in result.constraints:
        yield "C", task.target_dictionary.string(phrase_ids, post_process_symbol)
    for text, hypothesis in result.nbest:
        score = hypothesis.score / math.log(2)
        token_scores = np.diff(hypothesis.cumulative_log_probs, prepend=0) / math.log(2)
        yield "H", f"{score}\t{task.target_dictionary.string(hypothesis.tokens.tolist(), post_process_symbol)}"
        yield "D", f"{score}\t{text}"
        yield "P", " ".join(map("{:.4f}".format, token_scores.tolist()))
        if hypothesis.alignment is not None:
            yield "A", _format_alignment(hypothesis.alignment)


def _format_alignment(alignment: Sequence[tuple[int, int] | list[str]]) -> str:
    """A hard alignment has (source, target) index pairs, and a soft one the attention weights of each target token."""
    return " ".join(
        f"{entry[0]}-{entry[1]}" if isinstance(entry, tuple) else f"{target_index}-{','.join(entry)}"
        for target_index, entry in enumerate(alignment)
    )
