"""A translation as an editable list of words, each with its alignment weights over the source tokens."""

from dataclasses import dataclass

import numpy as np
import regex

from fairseq_plugin.pipelines.translation.parts import CharSpan, has_alphanumeric
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import NUMBER_PATTERN, WORD_PATTERN

DISTANCE_DECAY_CHARS = 12.0  # the decay length of a source token's influence on a projected boundary
_WORD = compile_lazily(rf"(?P<space>\s*+)(?P<word>{NUMBER_PATTERN}|{WORD_PATTERN}|\S)", regex.V1)
_PRETOKENIZED_WORD = compile_lazily(r"(?P<space>\s*+)(?P<word>\S++)")


@dataclass(eq=False)
class TargetWord:
    """A word, a number or a punctuation mark of a translation."""

    text: str
    leading_space: str
    weights: np.ndarray  # [source tokens]
    output_span: CharSpan = (0, 0)  # in the model output
    final_offset: int = 0  # in the postprocessed sentence
    protected_source_span: CharSpan | None = None  # in the model input, if this word is a restored protected span

    @property
    def is_protected(self) -> bool:
        return self.protected_source_span is not None

    @property
    def is_punctuation(self) -> bool:
        return not self.is_protected and not has_alphanumeric(self.text)


def find_words(text: str, is_pretokenized: bool) -> list[regex.Match[str]]:
    """Matches each word, number or punctuation mark (group "word") with its leading space (group "space")."""
    return list((_PRETOKENIZED_WORD if is_pretokenized else _WORD).finditer(text))


def get_piece_mask(token_offsets: np.ndarray, span: CharSpan) -> np.ndarray:
    """Returns a mask of the tokens that start within `span` or, if none does, of the token that contains `span`."""
    start, end = span
    mask = (token_offsets >= start) & (token_offsets < end)
    if start < end and len(mask) and not mask.any():
        mask[max(int(token_offsets.searchsorted(start)) - 1, 0)] = True
    return mask


def _overlaps(span: CharSpan, other_span: CharSpan) -> bool:
    return span[0] < other_span[1] and other_span[0] < span[1]


class AlignedTranslation:
    """The `span` and `source_offset` parameters of the methods refer to the model input."""

    def __init__(
        self,
        text: str,
        is_pretokenized: bool,
        weights: np.ndarray,
        target_offsets: np.ndarray,
        source_offsets: np.ndarray,
    ) -> None:
        """Splits the model output `text` into words. `weights` is [target tokens, source tokens].

        `target_offsets` and `source_offsets` are the start offsets of the tokens in `text` and in the model input.
        """
        self.source_offsets = source_offsets
        self.words: list[TargetWord] = []
        for match in find_words(text, is_pretokenized):
            span = match.span("word")
            token_mask = get_piece_mask(target_offsets, span)
            mean_weights = weights[token_mask].sum(0) / max(token_mask.sum(), 1)
            self.words.append(TargetWord(match["word"], match["space"], mean_weights, span, span[0]))

    def get_source_mask(self, span: CharSpan) -> np.ndarray:
        """Returns a [source tokens] mask of the tokens within `span`."""
        return get_piece_mask(self.source_offsets, span)

    def _stack_weights(self) -> np.ndarray:
        return np.array([word.weights for word in self.words]).reshape(len(self.words), len(self.source_offsets))

    def sum_attention(self, span: CharSpan) -> np.ndarray:
        """Returns each word's total weight on the source tokens within `span`, as [words]."""
        return self._stack_weights() @ self.get_source_mask(span)

    def compute_attention_fraction(self, span: CharSpan) -> np.ndarray:
        """Returns the fraction of each word's weight that is on the source tokens within `span`, as [words]."""
        return self.sum_attention(span) / (self._stack_weights().sum(1) + 1e-9)

    def find_target_boundary(self, source_offset: int) -> int:
        """Returns the number of words that translate the model input before `source_offset`."""
        distances = self.source_offsets + 0.5 - source_offset
        # Positive for tokens before the offset and negative for those after it, and largest near it.
        token_scores = -np.sign(distances) * np.exp(-abs(distances) / DISTANCE_DECAY_CHARS)
        weights = self._stack_weights()
        word_scores = weights / (weights.sum(1, keepdims=True) + 1e-9) @ token_scores
        return int(np.r_[0, word_scores[: self.find_trailing_punctuation()].cumsum()].argmax())

    def find_trailing_punctuation(self) -> int:
        """Returns the index of the word at which the trailing punctuation starts."""
        index = len(self.words)
        while index and self.words[index - 1].is_punctuation:
            index -= 1
        return index

    def insert_word(self, index: int, span: CharSpan) -> TargetWord:
        """Inserts an empty word at `index` that is aligned to `span`, and returns it."""
        word = TargetWord("", " " if index else "", self.get_source_mask(span).astype(np.float32))
        if index == 0 and self.words:
            self.words[0].leading_space = " "
        self.words.insert(index, word)
        return word

    def find_word(self, output_span: CharSpan) -> TargetWord | None:
        """Returns the first word that overlaps `output_span` of the model output."""
        return next((word for word in self.words if _overlaps(word.output_span, output_span)), None)

    def merge_words(self, output_span: CharSpan, output_text: str) -> TargetWord:
        """Merges the words that overlap `output_span` of the model output `output_text`, and returns the result."""
        first_word, *other_words = (word for word in self.words if _overlaps(word.output_span, output_span))
        for word in other_words:
            first_word.output_span = first_word.output_span[0], word.output_span[1]
            self.words.remove(word)
        first_word.text = output_text[slice(*first_word.output_span)]
        return first_word

    def remove_word(self, word: TargetWord) -> None:
        self.words.remove(word)
        if self.words:
            self.words[0].leading_space = ""
