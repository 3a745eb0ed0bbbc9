"""Word-level tagging accuracy and entity-level F1, in percent."""

from collections import Counter
from collections.abc import Sequence

from fairseq_plugin.evaluation.accuracy import compute_precision_recall_f1
from fairseq_plugin.evaluation.metrics import Metrics
from fairseq_plugin.text.entities import find_entities


class TagCounts:
    """Accumulates counts by entity type. An entity is a true positive only if its type and both boundaries match."""

    def __init__(self, has_entity_tags: bool) -> None:
        self.has_entity_tags = has_entity_tags
        self.word_count = 0
        self.correct_word_count = 0
        self.true_positives = Counter[str]()
        self.predicted_counts = Counter[str]()
        self.reference_counts = Counter[str]()

    def add_sentence(self, predicted_tags: Sequence[str], reference_tags: Sequence[str]) -> None:
        self.word_count += len(reference_tags)
        self.correct_word_count += sum(
            prediction == reference for prediction, reference in zip(predicted_tags, reference_tags, strict=True)
        )
        if self.has_entity_tags:
            predicted_entities = set(find_entities(predicted_tags))
            reference_entities = set(find_entities(reference_tags))
            self.true_positives.update(entity.type for entity in predicted_entities & reference_entities)
            self.predicted_counts.update(entity.type for entity in predicted_entities)
            self.reference_counts.update(entity.type for entity in reference_entities)

    def compute_metrics(self) -> Metrics:
        """Returns the word accuracy and, for entity tags, the micro-averaged and per-type precision, recall and F1."""
        accuracy = 100 * self.correct_word_count / max(self.word_count, 1)
        if not self.has_entity_tags:
            return {"accuracy": accuracy, "words": self.word_count}
        counters = self.true_positives, self.predicted_counts, self.reference_counts
        metrics_by_type = {}
        for entity_type in sorted(self.predicted_counts + self.reference_counts):
            metrics = compute_precision_recall_f1(*(counter[entity_type] for counter in counters))
            metrics["entities"] = self.reference_counts[entity_type]
            metrics_by_type[entity_type] = metrics
        micro_average = compute_precision_recall_f1(*(counter.total() for counter in counters))
        return {
            "precision": micro_average["precision"],
            "recall": micro_average["recall"],
            "f1": micro_average["f1"],
            "accuracy": accuracy,
            "words": self.word_count,
            "labels": metrics_by_type,
        }
