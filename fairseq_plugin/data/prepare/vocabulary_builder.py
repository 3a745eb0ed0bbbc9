"""Builds the vocabularies of a new data directory from its training text, or loads those of --vocab-from."""

import logging
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.checkpoint.metadata import ModelMetadata
from fairseq_plugin.data.data_directory import read_vocabularies
from fairseq_plugin.data.prepare.streams import ExampleStream, iter_split_examples
from fairseq_plugin.data.prepare.vocabulary_coverage import check_vocabulary_coverage
from fairseq_plugin.data.prepare.vocabulary_extension import extend_vocabularies
from fairseq_plugin.text.language_tokens import add_directions, add_language_symbols
from fairseq_plugin.text.languages import Direction, is_same_language_pair
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.text.tokenizers import MAX_TRAINING_SENTENCES, SentencePieceTokenizer, WordTokenizer
from fairseq_plugin.text.vocabulary import RESERVED_SYMBOLS, Vocabularies, Vocabulary
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 8000
MIN_MERGE_COUNT = 4000
MAX_MERGE_COUNT = 32_000
ALPHABET_SAMPLE_SIZE = 200_000
MAX_VOCAB_SIZE = 10_000_000
MAX_TOKENIZER_SAMPLE_BYTES = 200_000_000


@dataclass(frozen=True)
class VocabularyFlags:
    """The vocabulary flags of `prepare`. None means that a flag was not passed."""

    vocab_size: int | None = None
    tokenizer: str | None = None
    vocab_from: str | None = None
    target_vocab_size: int | None = None
    extra_vocab_size: int | None = None
    no_extend_vocab: bool = False

    def __post_init__(self) -> None:
        sizes = {
            "--vocab-size": self.vocab_size,
            "--target-vocab-size": self.target_vocab_size,
            "--extra-vocab-size": self.extra_vocab_size,
        }
        for flag, size in sizes.items():
            if size is not None and not 0 < size <= MAX_VOCAB_SIZE:
                raise InputError(f"{flag} must be from 1 to {MAX_VOCAB_SIZE:,}, got {size}")
        if self.vocab_from is not None and self.target_vocab_size:
            raise InputError("--vocab-from sets the vocabularies of both languages; remove --target-vocab-size")
        if self.vocab_from is not None and (self.vocab_size or self.tokenizer):
            raise InputError("--vocab-from sets the tokenizer and its size; remove --vocab-size and --tokenizer")
        if self.extra_vocab_size and self.no_extend_vocab:
            raise InputError("--extra-vocab-size and --no-extend-vocab are mutually exclusive; remove one of them")
        if self.vocab_from is None and (self.extra_vocab_size or self.no_extend_vocab):
            flag = "--extra-vocab-size" if self.extra_vocab_size else "--no-extend-vocab"
            raise InputError(f"{flag} requires --vocab-from, the checkpoint or data directory with the vocabulary")


def build_vocabularies(
    streams: Sequence[ExampleStream],
    flags: VocabularyFlags,
    directions: Sequence[Direction] = (),
    is_plain_text: bool = False,
) -> Vocabularies:
    """Learns the vocabularies from the training `streams`, or loads and extends those of `flags.vocab_from`.

    For translation, also adds the language tokens that `directions` require. `is_plain_text` is for `prepare text`.
    """
    inference_config = InferenceConfig()
    if flags.vocab_from is None:
        vocabularies = _learn_vocabularies(streams, flags, directions)
    elif os.path.isdir(flags.vocab_from):
        vocabularies = read_vocabularies(Path(flags.vocab_from))
    else:
        metadata = _read_metadata(flags.vocab_from)
        vocabularies = Vocabularies.from_state(metadata.vocabularies)
        inference_config = metadata.inference_config
    if len(directions) > 1 and vocabularies.target and not vocabularies.source.is_equivalent_to(vocabularies.target):
        raise InputError(
            "several directions need one vocabulary for all languages, "
            f"but --vocab-from {flags.vocab_from} has separate source and target vocabularies"
        )
    is_reversed = directions and is_same_language_pair(vocabularies.languages, directions[0][::-1])
    if is_reversed and vocabularies.target and not inference_config.has_language_tokens():
        vocabularies.source, vocabularies.target = vocabularies.target, vocabularies.source
    if is_plain_text and vocabularies.target:  # the model of --lm-path scores its translator's output
        vocabularies.source = vocabularies.target
    if flags.vocab_from is not None:
        # A shard shares the vocabulary of its first directory, and the model of --lm-path that of its translator.
        is_shared = os.path.isdir(flags.vocab_from) or (is_plain_text and vocabularies.target is not None)
        if flags.extra_vocab_size or not (is_shared or flags.no_extend_vocab):
            extend_vocabularies(vocabularies, streams, directions, flags.extra_vocab_size)
        target_vocabulary = vocabularies.target or vocabularies.source
        check_vocabulary_coverage(streams, vocabularies.source, target_vocabulary, directions)
    if not directions:
        return vocabularies
    inference_config = add_directions(inference_config, directions, vocabularies.source.tokenizer)
    for symbol in add_language_symbols(vocabularies, inference_config):
        if flags.vocab_from:
            logger.info("the vocabulary of --vocab-from lacks a language; adding the new token %s", symbol)
    return vocabularies


def read_parent_labels(flags: VocabularyFlags) -> list[str]:
    """Returns the labels of the checkpoint or data directory of --vocab-from, or an empty list."""
    if flags.vocab_from is None:
        return []
    if os.path.isdir(flags.vocab_from):
        return read_vocabularies(Path(flags.vocab_from)).labels
    return _read_metadata(flags.vocab_from).vocabularies["labels"]


def _read_metadata(path: str) -> ModelMetadata:
    from fairseq_plugin.checkpoint.files import read_checkpoint  # imports torch

    return read_checkpoint(path).metadata


def choose_vocab_size(texts: Iterable[str]) -> int:
    """Returns a translator's default vocabulary size, rounded to a multiple of 1,000.

    The size is the alphabet size plus 4 * sqrt(character count) BPE merges, within MIN_MERGE_COUNT and MAX_MERGE_COUNT.
    """
    alphabet: set[str] = set()
    character_count = 0
    for index, text in enumerate(texts):
        character_count += len(text)
        if index < ALPHABET_SAMPLE_SIZE:
            alphabet.update(text)
    merge_count = min(max(4 * character_count**0.5, MIN_MERGE_COUNT), MAX_MERGE_COUNT)
    return int(round(len(alphabet) + merge_count, -3))


def _learn_vocabularies(
    streams: Sequence[ExampleStream], flags: VocabularyFlags, directions: Sequence[Direction]
) -> Vocabularies:
    def iter_train_texts(sides: slice) -> Iterable[str]:
        for example in iter_split_examples(streams, "train"):
            if not example.drop_reason:
                yield from example.texts[sides]

    def learn_vocabulary(sides: slice, size: int | None, flag: str) -> Vocabulary:
        if flags.tokenizer == WordTokenizer.kind:
            return _learn_word_vocabulary(iter_train_texts(sides), size, flag)
        if size is None:
            size = choose_vocab_size(iter_train_texts(sides)) if directions else DEFAULT_VOCAB_SIZE
        return _learn_subword_vocabulary(_sample_texts(partial(iter_train_texts, sides)), size, flag)

    if flags.target_vocab_size is None:
        return Vocabularies(learn_vocabulary(slice(None), flags.vocab_size, "--vocab-size"))
    if len(directions) > 1:
        raise InputError("several directions need one vocabulary for all languages; remove --target-vocab-size")
    return Vocabularies(
        learn_vocabulary(slice(1), flags.vocab_size, "--vocab-size"),
        learn_vocabulary(slice(1, 2), flags.target_vocab_size, "--target-vocab-size"),
    )


def _sample_texts(read_texts: Callable[[], Iterable[str]]) -> Iterable[str]:
    """SentencePiece holds MAX_TRAINING_SENTENCES texts in memory. If they are long, this passes it fewer."""
    text_count = byte_count = 0
    for text in read_texts():
        text_count += 1
        byte_count += len(text.encode())
    if byte_count * min(text_count, MAX_TRAINING_SENTENCES) <= MAX_TOKENIZER_SAMPLE_BYTES * text_count:
        return read_texts()
    generator = random.Random(1)
    return (text for text in read_texts() if generator.random() * byte_count < MAX_TOKENIZER_SAMPLE_BYTES)


def _learn_subword_vocabulary(lines: Iterable[str], size: int, flag: str) -> Vocabulary:
    logger.info("learning a vocabulary of up to %s subwords", f"{size:,}")
    tokenizer = SentencePieceTokenizer.train(lines, size, flag)
    symbols = tokenizer.get_pieces()
    return Vocabulary(symbols, [0] * len(symbols), tokenizer)


def _learn_word_vocabulary(lines: Iterable[str], size: int | None, flag: str) -> Vocabulary:
    if size is not None and size <= len(RESERVED_SYMBOLS):
        raise InputError(f"{flag} must be above {len(RESERVED_SYMBOLS)}, the number of special symbols, got {size}")
    counts = Counter(word for line in lines for word in normalize_text(line).split())
    words = sorted(counts.keys() - set(RESERVED_SYMBOLS), key=lambda word: (-counts[word], word))
    symbols = [*RESERVED_SYMBOLS, *words][:size]
    return Vocabulary(symbols, [0] * len(symbols), WordTokenizer())
