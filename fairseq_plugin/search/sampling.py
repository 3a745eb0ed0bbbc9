"""Top-k, top-p (nucleus) and min-p sampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_plugin.search.generation_options import GenerationOptions

# A dataclass evaluates its annotations, which would import numpy.random in every command. An alias is lazy.
type RandomGenerator = np.random.Generator


@dataclass
class Sampler:
    """Samples the tokens of one batch. Each sequence has its own generator, so that batching does not affect it."""

    options: GenerationOptions
    generators: Sequence[RandomGenerator]
    vocabulary_size: int

    @property
    def candidate_count(self) -> int:
        """The number of most probable tokens that `sample_ranks` needs."""
        return min(self.options.top_k or self.vocabulary_size, self.vocabulary_size)

    def sample_ranks(self, log_probs: np.ndarray, sequence_ids: np.ndarray) -> np.ndarray:
        """Returns a column [N] for each row of `log_probs` [N, candidate_count], which is in descending order.

        A row may be offset by any constant. `sequence_ids` [N] holds the index of each row's generator.
        """
        weights = np.exp(log_probs.astype(np.float64) - log_probs[:, :1])  # relative to the best token
        preceding_weights = weights.cumsum(1) - weights
        is_in_nucleus = preceding_weights < self.options.top_p * weights.sum(1, keepdims=True)
        cumulative_weights = (weights * (is_in_nucleus & (weights >= self.options.min_p))).cumsum(1)
        fractions = np.array([self.generators[sequence_id].random() for sequence_id in sequence_ids])
        return (cumulative_weights <= fractions[:, None] * cumulative_weights[:, -1:]).sum(1)
