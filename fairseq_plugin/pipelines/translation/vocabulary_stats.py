"""Statistics of a model's training data, estimated from the counts in its vocabulary."""

import math
from functools import cached_property
from itertools import islice

from fairseq_plugin.text.vocabulary import PADDING_SYMBOL_PREFIX, Vocabulary
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.symbols import FULL_STOPS, UNK

MIN_SYMBOL_COUNT = 25  # a rarer symbol is as likely to corrupt a translation as to be copied
MIN_FULL_STOP_FRACTION = 1 / 50  # of all tokens, in a corpus whose sentences usually end with a full stop
MIN_HAN_CHARACTER_COUNT = 200  # distinct Han characters, in a corpus that is written in them
TITLE_CASE_SAMPLE_SIZE = 200  # frequent words
MIN_TITLE_CASE_FRACTION = 0.6  # of those words, whose capitalized form is a piece too
_HAN = compile_lazily(r"\p{Han}")


class VocabularyStats:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.splits_words = vocabulary.tokenizer.splits_words
        # A dictionary that was generated from a tokenizer's piece list has no real counts.
        self.has_counts = max(vocabulary.counts) > 1
        self.counts = vocabulary.counts if self.has_counts else [MIN_SYMBOL_COUNT] * len(vocabulary)
        self.total_count = sum(self.counts)

    def _collect_characters(self, min_count: int, max_count: float = math.inf) -> set[str]:
        pieces = [
            piece
            for piece, count in zip(self.vocabulary.symbols, self.counts, strict=True)
            if min_count <= count <= max_count and not piece.startswith(("<", PADDING_SYMBOL_PREFIX))
        ]
        return set("".join(pieces))

    @cached_property
    def seen_characters(self) -> set[str]:
        """The characters of the pieces that occur in the training data."""
        return self.frequent_characters | self._collect_characters(1, MIN_SYMBOL_COUNT - 1)

    @cached_property
    def frequent_characters(self) -> set[str]:
        return self._collect_characters(MIN_SYMBOL_COUNT)

    @cached_property
    def is_pretokenized(self) -> bool:
        """Whether the input must already be split into subword pieces, such as `▁Mr .` or `2.@@ 5`."""
        symbols = self.vocabulary.symbols
        return not self.splits_words and any(piece.startswith("▁") or piece.endswith("@@") for piece in symbols)

    @cached_property
    def supports_han(self) -> bool:
        return len(_HAN.findall("".join(self.seen_characters))) >= MIN_HAN_CHARACTER_COUNT

    @cached_property
    def supports_any_case(self) -> bool:
        """Whether the training data had many case styles, as web text does, so that most words have a capital form."""
        words = (piece[1:] for piece in self.vocabulary.symbols if piece[:1] in "▁Ġ" and len(piece) > 4)
        sample = islice((word for word in words if word.isascii() and word.islower()), TITLE_CASE_SAMPLE_SIZE)
        capitalized_count = sum(bool(self.get_word_count(word.capitalize())) for word in sample)
        return capitalized_count >= MIN_TITLE_CASE_FRACTION * TITLE_CASE_SAMPLE_SIZE

    def _get_byte_fallback_count(self, character: str) -> int:
        """Returns the count of the rarest byte piece in the UTF-8 encoding of `character`."""
        ids = (self.vocabulary.ids.get(f"<0x{byte:02X}>") for byte in character.encode())
        return min(0 if id_ is None else self.counts[id_] for id_ in ids)

    def is_in_vocabulary(self, word: str) -> bool:
        """Returns whether `word` can be encoded with pieces that occur in the training data."""
        if not self.splits_words:
            return word in self.vocabulary.ids
        if self.supports_han and _HAN.match(word):  # a rare character is part of a word, so copying it does not help
            return True
        return all(character in self.seen_characters or self._get_byte_fallback_count(character) for character in word)

    def is_frequent_symbol(self, symbol: str) -> bool:
        if not self.splits_words:
            return symbol in self.vocabulary.ids
        return all(
            character in self.frequent_characters or self._get_byte_fallback_count(character) >= MIN_SYMBOL_COUNT
            for character in symbol
        )

    def get_word_count(self, word: str) -> int:
        """Returns the training count of `word` if it is encoded as one piece, and otherwise 0."""
        (ids,) = self.vocabulary.encode([word])
        return self.counts[ids[0]] if len(ids) == 1 and ids[0] != UNK else 0

    def compute_unigram_log_prob(self, word: str) -> float:
        """Returns the log-probability of the pieces of `word` under a unigram model with add-0.1 smoothing."""
        (ids,) = self.vocabulary.encode([word])
        counts = (0 if id_ == UNK else self.counts[id_] for id_ in ids)
        return sum(math.log((count + 0.1) / self.total_count) for count in counts)

    def is_common_word(self, word: str) -> bool:
        """Returns whether `word` also occurs in lower case in the training data, and so is not a proper name."""
        return self.get_word_count(word.lower()) > self.get_word_count(word.capitalize()) / 20

    @cached_property
    def terminal_punctuation(self) -> str:
        """The full stop that training sentences usually end with, or "". A word-level model's has a leading space."""
        if not self.has_counts:
            return ""
        ids = self.vocabulary.ids
        counts = {full_stop: self.counts[ids[full_stop]] for full_stop in FULL_STOPS if full_stop in ids}
        full_stop = max(counts, key=counts.__getitem__, default="")
        if not full_stop or counts[full_stop] < MIN_FULL_STOP_FRACTION * self.total_count:
            return ""
        return full_stop if self.splits_words else f" {full_stop}"
