"""Restores the letters that a pretrained model writes as <unk> because its vocabulary lacks them, as in No<unk>l."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import regex

from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.text.languages import get_base_language
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.symbols import BOS, EOS, PAD, UNK

REPLACEMENT_CHARACTER = "\ufffd"  # stands for an <unk> that could not be restored
MAX_GAPS_PER_WORD = 2
_WORD_WITH_GAPS = compile_lazily(rf"(?<!\p{{L}})\p{{L}}*+(?:{REPLACEMENT_CHARACTER}\p{{L}}*+)++")
_REPEATED_GAP = compile_lazily(rf"{REPLACEMENT_CHARACTER}(?: ?{REPLACEMENT_CHARACTER}){{2,}}")  # a degenerate output
_SENTENCE_START = compile_lazily(r"(?r)(?:^|[.!?:«„“\"])[\s\p{P}]*$")
_LIGATURE_EXPANSIONS = str.maketrans({"œ": "oe", "æ": "ae"})  # the word lists have no ligatures


@functools.cache
def _load_word_counts(language: str) -> tuple[Mapping[str, int], set[str]]:
    """Returns the counts of lower-case words of `language`, and their letters. Both are empty if it has no list."""
    from spellchecker import SpellChecker

    if language not in SpellChecker.languages():
        return {}, set()
    word_frequency = SpellChecker(language).word_frequency
    return word_frequency.dictionary, {*word_frequency.letters, *("œæ" if language == "fr" else "")}


class UnknownTokenRestorer:
    def __init__(self, target_stats: VocabularyStats, added_letters: str = "") -> None:
        """`added_letters` are in the vocabulary, but were <unk> during pretraining."""
        self.target_stats = target_stats
        self.added_letters = added_letters

    @cached_property
    def drops_unknown_tokens(self) -> bool:
        """Whether the detokenizer omits <unk>. Otherwise it is visible in the output."""
        return not self.target_stats.vocabulary.decode([UNK]).strip()

    def decode(self, ids: Sequence[int], language: str) -> str:
        """Detokenizes `ids`. Each <unk> becomes the most probable missing letter, or else `REPLACEMENT_CHARACTER`."""
        vocabulary = self.target_stats.vocabulary
        if UNK not in ids or not self.drops_unknown_tokens:
            return vocabulary.decode(ids)
        pieces = [
            REPLACEMENT_CHARACTER if id_ == UNK else vocabulary.symbols[id_]
            for id_ in ids
            if id_ not in (BOS, PAD, EOS)
        ]
        text = _REPEATED_GAP.sub(REPLACEMENT_CHARACTER, vocabulary.tokenizer.detokenize(pieces))
        return _WORD_WITH_GAPS.sub(lambda match: self._restore_word(match, get_base_language(language)), text)

    def _restore_word(self, match: regex.Match[str], language: str) -> str:
        fragments = match[0].split(REPLACEMENT_CHARACTER)
        is_sentence_start = bool(_SENTENCE_START.search(match.string, 0, match.start()))
        # A lone <unk> is more often a symbol than a word, unless it starts a sentence.
        is_word = any(fragments) or (is_sentence_start and match.end() < len(match.string))
        if len(fragments) > MAX_GAPS_PER_WORD + 1 or not is_word:
            return match[0]
        word_counts, letters = _load_word_counts(language)
        candidates = self._build_candidates(fragments, letters or self.target_stats.seen_characters, is_sentence_start)
        if not word_counts:
            return self._select_by_vocabulary(candidates) or match[0]
        # A word that is not listed may be a compound or an inflected form of a listed prefix.
        min_length = min(match[0].rindex(REPLACEMENT_CHARACTER) + 2, len(match[0]))
        for length in range(len(match[0]), min_length - 1, -1):
            counts = {
                word: word_counts.get(word[:length].lower().translate(_LIGATURE_EXPANSIONS), 0) for word in candidates
            }
            if any(counts.values()):
                return max(counts, key=counts.__getitem__)
        return match[0]

    def _build_candidates(self, fragments: list[str], letters: set[str], is_sentence_start: bool) -> list[str]:
        """Joins `fragments` with each combination of `letters` that, in its letter case, the vocabulary lacks."""
        known_text = "".join(fragments)
        is_all_caps = len(known_text) > 1 and known_text.isupper()
        lower_letters = sorted(letter for letter in letters if letter.islower() and len(letter.upper()) == 1)
        upper_letters = [letter.upper() for letter in lower_letters]
        letters_by_gap = [upper_letters if is_all_caps else lower_letters] * (len(fragments) - 1)
        if not fragments[0] and not is_all_caps:
            letters_by_gap[0] = upper_letters if is_sentence_start else lower_letters + upper_letters
        known_characters = self.target_stats.seen_characters.difference(self.added_letters)
        missing_letters_by_gap = [
            [letter for letter in gap_letters if letter not in known_characters] for gap_letters in letters_by_gap
        ]
        return [
            fragments[0] + "".join(letter + fragment for letter, fragment in zip(fill, fragments[1:], strict=True))
            for fill in itertools.product(*missing_letters_by_gap)
        ]

    def _select_by_vocabulary(self, candidates: list[str]) -> str | None:
        """For a language with no word list: the vocabulary may lack a capital, but have the word in lower case."""
        vocabulary = self.target_stats.vocabulary
        encodings = vocabulary.encode([word.lower() for word in candidates])
        known_words = [
            word for word, ids in zip(candidates, encodings, strict=True) if len(vocabulary.decode(ids[:1])) > 1
        ]
        return max(known_words, key=lambda word: self.target_stats.compute_unigram_log_prob(word.lower()), default=None)
