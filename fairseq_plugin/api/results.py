"""The dicts that the model methods return. The commands print the same keys under --json."""

from typing import NotRequired, TypedDict

from fairseq_plugin.evaluation.metrics import Metrics


class ScoredTranslation(TypedDict):
    translation: str
    score: float  # the mean natural-log probability of its tokens


class AlignmentLink(TypedDict):
    source: str
    target: str
    source_span: list[int]  # [start, end] character offsets in the input line
    target_span: list[int]  # [start, end] character offsets in the translation


class TranslationResult(ScoredTranslation):
    """The result of `translate(json=True)` for one line."""

    alternatives: list[ScoredTranslation]
    alignment: list[AlignmentLink]


class EvaluationReport(Metrics):
    """The result of `evaluate` for one model. Which metrics it has depends on the model's task."""

    checkpoint: str
    lines: int
    source_lang: NotRequired[str]
    target_lang: NotRequired[str]


class ValidationRecord(TypedDict):
    update: int | None
    scores: dict[str, float]
    epoch: NotRequired[int]
    seconds: NotRequired[float]


class TrainingDataInfo(TypedDict):
    folder: str  # the data directory
    sentences: int | None


class CheckpointInfo(TypedDict):
    """The result of `info`."""

    checkpoint: str
    kind: str
    arch: str
    source_languages: list[str]
    target_languages: list[str]
    directions: list[str]
    labels: list[str]
    shape: dict[str, dict[str, int]]  # the dimensions of the encoder and the decoder
    parameters: int
    file_bytes: int
    tokenizer: str
    vocabulary: dict[str, int]  # the source and target vocabulary sizes
    parent: str | None
    data: TrainingDataInfo | None
    updates: int
    epoch: int
    seconds: float | None
    validation: ValidationRecord | None
    best_validation: ValidationRecord | None
    validations: list[ValidationRecord]
