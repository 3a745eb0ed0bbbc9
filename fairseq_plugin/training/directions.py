"""Selection of a data directory's translation directions, and validation metrics for each direction."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import metrics
from fairseq.data import data_utils
from fairseq.logging.meters import MetersDict
from sacrebleu import BLEU

from fairseq_plugin.criterions.cross_entropy import sum_logged_values
from fairseq_plugin.data.data_directory import read_manifest
from fairseq_plugin.text.languages import Direction, match_language_codes, parse_directions
from fairseq_plugin.utils.errors import InputError

MAX_NGRAM_ORDER = 4
# The keys under which fairseq's translation task logs BLEU's sufficient statistics.
BLEU_KEYS = (
    *(f"_bleu_{statistic}_{order}" for statistic in ("counts", "totals") for order in range(MAX_NGRAM_ORDER)),
    "_bleu_sys_len",
    "_bleu_ref_len",
)
PER_DIRECTION_KEYS = "loss", "sample_size", *BLEU_KEYS


def select_directions(
    data_directory: Path, source_lang: str | None, target_lang: str | None, lang_pairs: str | None
) -> list[Direction]:
    """Returns the directions that --source-lang, --target-lang and --lang-pairs select, in the directory's codes.

    The result is empty if the directory contains only dictionaries, and the flags name no direction.
    """
    languages = [path.name.removeprefix("dict.").removesuffix(".txt") for path in data_directory.glob("dict.*.txt")]

    def resolve_language(code: str) -> str:
        matches = match_language_codes(code, languages)
        if len(matches) != 1:
            raise InputError(f"{data_directory} has no dict.{code}.txt; check --source-lang and --target-lang")
        return matches[0]

    source_lang = source_lang and resolve_language(source_lang)
    target_lang = target_lang and resolve_language(target_lang)
    manifest = read_manifest(data_directory)
    pairs = manifest.get("directions") or [manifest.get("languages") or data_utils.infer_language_pair(data_directory)]
    stored_directions = [(source, target) for source, target in pairs if source and target]
    if source_lang and target_lang and not (lang_pairs or "directions" in manifest):
        return [(source_lang, target_lang)]

    available_directions = [*stored_directions, *((target, source) for source, target in stored_directions)]
    requested_directions = [
        (resolve_language(source), resolve_language(target))
        for source, target in (parse_directions(lang_pairs) if lang_pairs else [])
    ]
    for candidates in [requested_directions] if requested_directions else [stored_directions, available_directions]:
        selected_directions = [
            (source, target)
            for source, target in candidates
            if source_lang in (None, source) and target_lang in (None, target)
        ]
        if selected_directions and set(selected_directions) <= set(available_directions):
            return list(dict.fromkeys([*selected_directions, *requested_directions]))
    if stored_directions:
        raise InputError(
            f"{data_directory} contains only the directions {', '.join(map('-'.join, stored_directions))}; "
            "check --source-lang, --target-lang and --lang-pairs"
        )
    return []


def add_direction_metrics(
    logging_output: dict[str, Any], batch_direction: Direction, directions: Sequence[Direction]
) -> dict[str, Any]:
    """Returns a batch's `logging_output` with its metrics repeated under keys such as "fr-en:loss".

    The other `directions` get zeros, because every process must log the same keys.
    """
    direction_metrics = {
        f"{'-'.join(direction)}:{key}": logging_output[key] * int(direction == batch_direction)
        for direction in directions
        for key in PER_DIRECTION_KEYS
        if key in logging_output
    }
    return {**logging_output, **direction_metrics}


def reduce_direction_metrics(logging_outputs: list[dict[str, Any]], directions: Sequence[Direction]) -> None:
    """Logs the loss and BLEU of each direction, from the keys that `add_direction_metrics` added."""
    for prefix in map("-".join, directions):
        if sample_size := sum_logged_values(logging_outputs, f"{prefix}:sample_size"):
            loss = sum_logged_values(logging_outputs, f"{prefix}:loss") / sample_size / math.log(2)
            metrics.log_scalar(f"{prefix}:loss", loss, sample_size, round=3)
        bleu_statistics = np.array([sum_logged_values(logging_outputs, f"{prefix}:{key}") for key in BLEU_KEYS])
        if bleu_statistics.any():
            metrics.log_scalar(f"_{prefix}:bleu", bleu_statistics)
            metrics.log_derived(f"{prefix}:bleu", partial(_compute_bleu, f"_{prefix}:bleu"))


def _compute_bleu(meter_key: str, meters: MetersDict) -> float:
    *ngram_counts, hypothesis_length, reference_length = map(round, meters[meter_key].sum)
    match_counts, total_counts = ngram_counts[:MAX_NGRAM_ORDER], ngram_counts[MAX_NGRAM_ORDER:]
    bleu = BLEU.compute_bleu(match_counts, total_counts, hypothesis_length, reference_length, smooth_method="exp")
    return round(bleu.score, 2)
