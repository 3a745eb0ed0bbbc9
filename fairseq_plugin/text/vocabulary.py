"""Mappings between a tokenizer's pieces and token ids."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fairseq_plugin.text.languages import is_same_language_pair
from fairseq_plugin.text.tokenizers import TOKENIZERS, Tokenizer
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import BOS, EOS, MASK_SYMBOL, PAD, SPECIAL_SYMBOLS, UNK

RESERVED_SYMBOLS = (*SPECIAL_SYMBOLS, MASK_SYMBOL)
PADDING_SYMBOL_PREFIX = "madeupword"


def is_text_symbol(symbol: str) -> bool:
    """Whether `symbol` is neither reserved nor a `madeupword` entry, with which fairseq pads its dictionaries."""
    return symbol not in RESERVED_SYMBOLS and not symbol.startswith(PADDING_SYMBOL_PREFIX)


@dataclass
class Vocabulary:
    """A tokenizer and its symbols, indexed by token id."""

    symbols: list[str]
    counts: list[int]  # occurrences in the training text of this model or of its parent model
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each symbol except the reserved ones, so that a literal `</s>` in text is an ordinary word."""
        ids = dict(zip(self.symbols, range(len(self)), strict=True))
        for symbol in RESERVED_SYMBOLS:
            ids.pop(symbol, None)
        return ids

    def is_equivalent_to(self, other: Vocabulary) -> bool:
        return self.symbols == other.symbols and self.tokenizer.model == other.tokenizer.model

    def is_extension_of(self, other: Vocabulary) -> bool:
        """Whether this is `other` with further symbols after its last one, as `prepare --vocab-from` appends them."""
        has_same_kind = self.tokenizer.kind == other.tokenizer.kind != Tokenizer.kind
        return has_same_kind and len(self) > len(other) and self.symbols[: len(other)] == other.symbols

    def with_symbols(self, symbols: Iterable[str], tokenizer: Tokenizer) -> Vocabulary:
        """Returns a copy that has `tokenizer`, and appends those of `symbols` that it lacks, with count 0."""
        existing_symbols = set(self.symbols)
        new_symbols = [symbol for symbol in dict.fromkeys(symbols) if symbol not in existing_symbols]
        return Vocabulary(self.symbols + new_symbols, self.counts + [0] * len(new_symbols), tokenizer)

    def get_id(self, symbol: str) -> int:
        """Returns the id of any symbol, including a reserved one."""
        return self.ids[symbol] if symbol in self.ids else self.symbols.index(symbol)

    @cached_property
    def mask_id(self) -> int:
        return self.symbols.index(MASK_SYMBOL)

    def get_whole_words(self, min_count: int = 0) -> dict[int, str]:
        """Maps the id of each word-initial piece with at least `min_count` occurrences to its text.

        The entries are in order of descending count.
        """
        words = {}
        for token_id in sorted(range(len(self)), key=lambda token_id: -self.counts[token_id]):
            piece = self.symbols[token_id]
            if (
                self.counts[token_id] < min_count
                or not is_text_symbol(piece)
                or not self.tokenizer.is_word_start(piece)
            ):
                continue
            if word := self.tokenizer.to_sentencepiece_form(piece).removeprefix("▁"):
                words[token_id] = word
        return words

    def build_word_to_id(self, min_count: int = 0) -> dict[str, int]:
        """Maps the text of each word-initial piece to its id, in order of descending count.

        Where two pieces have the same text, such as "," and "▁,", the more frequent one is used.
        """
        ids: dict[str, int] = {}
        for token_id, word in self.get_whole_words(min_count).items():
            ids.setdefault(word, token_id)
        return ids

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each line, without </s>."""
        get_id = self.ids.get
        return [[get_id(piece, UNK) for piece in pieces] for pieces in self.tokenizer.tokenize(lines)]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each word of a sentence. Some tokenizers encode the space before a word."""
        return self.encode([f" {word}" if index else word for index, word in enumerate(words)])

    def encode_with_masks(self, line: str) -> list[int]:
        """Returns the token ids of `line`, in which each `<mask>` and the whitespace before it become `mask_id`."""
        first_segment, *other_segments = re.sub(rf"(?<!\s)\s+{MASK_SYMBOL}", MASK_SYMBOL, line).split(MASK_SYMBOL)
        ids = self.encode([first_segment])[0]
        for segment in other_segments:
            ids.append(self.mask_id)
            ids.extend(self.ids.get(piece, UNK) for piece in self.tokenizer.tokenize_continuation(segment))
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.detokenize(self._get_text_pieces(ids))

    def decode_continuation(self, prompt_ids: Iterable[int], ids: Iterable[int]) -> str:
        """Returns the text that `ids` append to that of `prompt_ids`. Unlike `decode`, it may contain line breaks."""
        return self.tokenizer.detokenize_continuation(self._get_text_pieces(prompt_ids), self._get_text_pieces(ids))

    def _get_text_pieces(self, ids: Iterable[int]) -> list[str]:
        return [self.symbols[token_id] for token_id in ids if token_id not in (BOS, PAD, EOS)]

    def to_state(self) -> dict[str, Any]:
        # The lists are joined into strings, because torch's safe unpickler is slow on long lists.
        return {
            "symbols": "\n".join(self.symbols),
            "counts": " ".join(map(str, self.counts)),
            "tokenizer": self.tokenizer.kind,
            "tokenizer_model": self.tokenizer.model,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], cached_tokenizer: Tokenizer | None = None) -> Vocabulary:
        """Inverts `to_state`. `cached_tokenizer` is reused if it equals the stored one, to avoid a second load."""
        tokenizer_class = TOKENIZERS[state["tokenizer"]]
        model = state["tokenizer_model"]
        tokenizer = cached_tokenizer
        if tokenizer is None or type(tokenizer) is not tokenizer_class or tokenizer.model != model:
            tokenizer = tokenizer_class(model)
        return cls(state["symbols"].split("\n"), list(map(int, state["counts"].split())), tokenizer)


@dataclass
class Vocabularies:
    """The vocabularies, languages and labels that a model needs to encode its input and decode its output."""

    source: Vocabulary
    target: Vocabulary | None = None  # translators only
    languages: list[str] = field(default_factory=list)  # source and target
    labels: list[str] = field(default_factory=list)  # in class index order; a regressor has exactly one
    text_column_count: int = 1  # 2 for sentence pairs; 0 if a line is a pair whenever it contains a tab
    is_tagger: bool = False  # whether the labels apply to words rather than to lines
    is_multilabel: bool = False  # whether a line has any number of the labels, rather than exactly one

    @property
    def is_regressor(self) -> bool:
        return len(self.labels) == 1 and not self.is_multilabel

    def is_extension_of(self, other: Vocabularies) -> bool:
        """Whether the source or the target extends that of `other`, and the other side does too or is unchanged."""
        sides = [(self.source, other.source), (self.target or self.source, other.target or other.source)]
        changed_sides = [(side, other_side) for side, other_side in sides if side.symbols != other_side.symbols]
        return bool(changed_sides) and all(side.is_extension_of(other_side) for side, other_side in changed_sides)

    def to_state(self) -> dict[str, Any]:
        """Serializes for a checkpoint. The keys belong to the file format and must not change with the field names."""
        return {
            "source": self.source.to_state(),
            "target": self.target and self.target.to_state(),
            "languages": self.languages,
            "labels": self.labels,
            "text_columns": self.text_column_count,
            "tags_words": self.is_tagger,
            **({"multilabel": True} if self.is_multilabel else {}),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Vocabularies:
        source = Vocabulary.from_state(state["source"])
        return cls(
            source=source,
            target=state["target"] and Vocabulary.from_state(state["target"], source.tokenizer),
            languages=state["languages"],
            labels=state["labels"],
            text_column_count=state["text_columns"],
            is_tagger=state.get("tags_words", False),  # since format 3
            is_multilabel=state.get("multilabel", False),
        )

    def merge_from_checkpoint(self, saved: Vocabularies, has_directions: bool = False) -> None:
        """Checks that a checkpoint's vocabularies, `saved`, have the same symbols, and merges them in place.

        Each count becomes the maximum of the two, and a missing tokenizer is taken from `saved`. The reverse of the
        checkpoint's language pair is an error, unless `has_directions` says that the model is multilingual.
        """
        is_reversed = self.languages != saved.languages and is_same_language_pair(self.languages, saved.languages[::-1])
        if self.languages and is_reversed and not has_directions:
            raise InputError(
                f"the checkpoint translates {' to '.join(saved.languages)}, "
                f"but the data is read as {' to '.join(self.languages)}; "
                "to train the other direction from it, use --init-from"
            )
        for vocabulary, saved_vocabulary in ((self.source, saved.source), (self.target, saved.target)):
            if vocabulary is None or saved_vocabulary is None:
                continue
            if vocabulary.symbols != saved_vocabulary.symbols:
                raise InputError(
                    f"the data directory's vocabulary ({len(vocabulary):,} symbols) is not the checkpoint's "
                    f"({len(saved_vocabulary):,}). Prepare the data with --vocab-from CHECKPOINT, "
                    "or train a new model from it with --init-from"
                )
            vocabulary.counts = list(map(max, vocabulary.counts, saved_vocabulary.counts, strict=True))
            if vocabulary.tokenizer.kind == Tokenizer.kind:
                vocabulary.tokenizer = saved_vocabulary.tokenizer
