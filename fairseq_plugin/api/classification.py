"""Sentence classifiers and regressors."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Iterable
from typing import cast, overload

import numpy as np

from fairseq_plugin.api.labelled import LabelledModel
from fairseq_plugin.data.readers.examples import Example
from fairseq_plugin.evaluation.correlation import compute_regression_metrics
from fairseq_plugin.evaluation.metrics import Metrics
from fairseq_plugin.pipelines.classification import ClassificationPipeline
from fairseq_plugin.pipelines.lines import Progress, TextInput, process_lines
from fairseq_plugin.utils.errors import LineError
from fairseq_plugin.utils.threads import limit_threads_after_fork


class ProbabilisticModel(LabelledModel):
    """The base class of single-label and multi-label classifiers."""

    pipeline_class = ClassificationPipeline

    @overload
    def probabilities(
        self, text: str, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> dict[str, float]: ...
    @overload
    def probabilities(
        self, text: Iterable[str], batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> list[dict[str, float]]: ...
    @limit_threads_after_fork()
    def probabilities(
        self, text: TextInput, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> dict[str, float] | list[dict[str, float]]:
        """Returns each label's probability, or {} for a blank line. A tab separates the two texts of a pair."""
        pipeline = cast(ClassificationPipeline, self._get_pipeline(fast))
        return process_lines(text, pipeline.predict_probabilities, batch_size, progress)


class ClassificationModel(ProbabilisticModel):
    description = "classifier"

    @overload
    def classify(
        self, text: str, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> str: ...
    @overload
    def classify(
        self, text: Iterable[str], batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> list[str]: ...
    @limit_threads_after_fork()
    def classify(
        self, text: TextInput, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> str | list[str]:
        """Returns the most probable label, or "" for a blank line. A tab separates the two texts of a pair."""
        pipeline = cast(ClassificationPipeline, self._get_pipeline(fast))
        return process_lines(text, pipeline.predict_labels, batch_size, progress)

    def _compute_metrics(
        self, lines: list[str], examples: list[Example], batch_size: int | None, fast: bool, progress: Progress
    ) -> Metrics:
        from fairseq_plugin.evaluation.accuracy import compute_classification_metrics, get_reference_labels

        references = get_reference_labels(examples, self.labels)
        predictions = self.classify(lines, batch_size, fast, progress)
        return compute_classification_metrics(predictions, references, self.labels)


class RegressionModel(LabelledModel):
    description = "regressor"
    pipeline_class = ClassificationPipeline

    @overload
    def classify(
        self, text: str, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> float: ...
    @overload
    def classify(
        self, text: Iterable[str], batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> list[float]: ...
    @limit_threads_after_fork()
    def classify(
        self, text: TextInput, batch_size: int | None = None, fast: bool = False, progress: Progress = False
    ) -> float | list[float]:
        """Returns the predicted score, or NaN for a blank line. A tab separates the two texts of a pair."""
        pipeline = cast(ClassificationPipeline, self._get_pipeline(fast))
        return process_lines(text, pipeline.predict_scores, batch_size, progress)

    def _compute_metrics(
        self, lines: list[str], examples: list[Example], batch_size: int | None, fast: bool, progress: Progress
    ) -> Metrics:
        from fairseq_plugin.data.prepare.regression_labels import parse_example_score

        references = np.array([parse_example_score(example) for example in examples])
        predictions = np.array(self.classify(lines, batch_size, fast, progress))
        is_blank = np.isnan(predictions)
        if is_blank.any():
            raise LineError(int(is_blank.argmax()) + 1, "the text column is empty; fill it in, or remove the row")
        return compute_regression_metrics(predictions, references)
