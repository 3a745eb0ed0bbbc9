"""Sentence segmentation, and the splitting of sentences that are too long for the model."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import sentencex

from fairseq_plugin.checkpoint.inference_config import LengthStats
from fairseq_plugin.pipelines.translation.parts import InlineTag
from fairseq_plugin.pipelines.translation.preprocessing.segment import INLINE_TAG_CHAR, PROTECTED_SPAN_CHAR, Segment
from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.text.languages import get_base_language
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.symbols import SENTENCE_TERMINATORS
from fairseq_plugin.utils.word_patterns import UNSPACED_SCRIPTS

SEGMENTER_WINDOW_SIZE = 2000  # characters; the segmenter's run time is superlinear in its input length
SEGMENTER_SURROGATE = "Anna"  # replaces a protected span in the segmenter's input
SENTENCE_BOUNDARY_SCORE = 3.0
CLAUSE_BOUNDARY_SCORE = 1.0
MAX_CHUNK_LENGTH_FACTOR = 1.5  # a chunk of a long sentence has at most this multiple of the preferred token count

_TERMINATOR = compile_lazily(f"[{SENTENCE_TERMINATORS}]")
_LAST_WORD_CHAR = compile_lazily(rf"(?r)[\w{PROTECTED_SPAN_CHAR}]")
_NEXT_WORD = compile_lazily(rf"[^\w{PROTECTED_SPAN_CHAR}]{{0,40}}+([\w{PROTECTED_SPAN_CHAR}]{{0,40}})")
# An initial, or a title without a vowel such as St or Mrs. The segmenter's French abbreviation list lacks them.
_ABBREVIATED_TITLE = compile_lazily(r"(?<!\w)(?:\p{Lu}|[B-DF-HJ-NP-TV-XZ][b-df-hj-np-tv-xz]{1,3}|MM)\.\s*+$")
# The characters that tokenization inserts: in BPE or word-level text, and in SentencePiece text.
_BPE_TOKEN_SEPARATOR = compile_lazily(r"@@ | (?=[.,;:!?…)]+(?: |$))")
_SENTENCEPIECE_TOKEN_SEPARATOR = compile_lazily(r" ")
_WORD_WITH_PUNCTUATION = compile_lazily(rf"(?:[{UNSPACED_SCRIPTS}]\p{{M}}*+|[^\s{UNSPACED_SCRIPTS}]++)\p{{P}}*+")
_SEGMENTER_REPLACEMENTS = {ord("▁"): " ", ord("…"): ".", ord(PROTECTED_SPAN_CHAR): SEGMENTER_SURROGATE}


class SentenceSeparator(str):
    """The whitespace between two sentences. Whether the translation needs a space depends on its script."""


def split_sentences(segment: Segment, language: str, vocab_stats: VocabularyStats) -> Iterator[str | Segment]:
    """Yields the sentences of `segment`, with a `SentenceSeparator` between them. `language` defaults to English."""
    terminator = _TERMINATOR.search(segment.text)
    last_word_char = terminator and _LAST_WORD_CHAR.search(segment.text)
    if not terminator or not last_word_char or last_word_char.start() < terminator.start():
        return iter([segment])
    text, segment_indices = _build_segmenter_input(segment, vocab_stats)
    base_language = get_base_language(language or "en")
    starts = [segment_indices[start] for start in _find_sentence_starts(text, base_language, vocab_stats)]
    if vocab_stats.is_pretokenized:
        token_starts = {segment.text.rfind(" ", 0, start) + 1 for start in starts}
        return _split_segment(segment, sorted(token_starts - {0}))
    return _split_segment(segment, [_include_opening_tags(segment, start) for start in starts])


def _build_segmenter_input(segment: Segment, vocab_stats: VocabularyStats) -> tuple[str, list[int]]:
    """Returns `segment` as detokenized text without tags, and the index in `segment.text` of each character."""
    omitted_indices = {index for index, marker in segment.markers.items() if isinstance(marker, InlineTag)}
    if not vocab_stats.splits_words:
        is_sentencepiece = vocab_stats.is_pretokenized and "▁" in segment.text
        separator = _SENTENCEPIECE_TOKEN_SEPARATOR if is_sentencepiece else _BPE_TOKEN_SEPARATOR
        for match in separator.finditer(segment.text):
            omitted_indices.update(range(*match.span()))
    characters: list[str] = []
    segment_indices: list[int] = []
    for index, character in enumerate(segment.text):
        if index in omitted_indices:
            continue
        characters.append(" " if character.isspace() else character)
        if character == PROTECTED_SPAN_CHAR:
            segment_indices += [index] * len(SEGMENTER_SURROGATE)
        else:
            segment_indices.append(index)
    return "".join(characters).translate(_SEGMENTER_REPLACEMENTS), segment_indices


def _find_sentence_starts(text: str, language: str, vocab_stats: VocabularyStats) -> Iterator[int]:
    """Yields the offset in `text` of each sentence after the first, without the segmenter's common false positives."""
    has_upper_case = not text.islower()
    window_start = 0
    while window_start < len(text):
        window = text[window_start : window_start + SEGMENTER_WINDOW_SIZE]
        boundaries = [sentence["start_index"] for sentence in sentencex.get_sentence_boundaries(language, window)][1:]
        for boundary in boundaries:
            start = window_start + boundary
            left_context = text[max(start - 12, 0) : start]
            word = _NEXT_WORD.match(text, start)[1]
            if not word or (word[0].islower() and has_upper_case):
                continue
            is_missing_space = word.istitle() and left_context[-3:-1].islower()  # as in "end.Next"
            is_inside_token = left_context[-1] == "." and word[0].isascii() and not is_missing_space
            if not is_inside_token and not _is_name_after_title(left_context, word, vocab_stats):
                yield start
        is_last_window = window_start + SEGMENTER_WINDOW_SIZE >= len(text)
        window_start += len(window) if not boundaries or is_last_window else boundaries[-1]


def _is_name_after_title(left_context: str, word: str, vocab_stats: VocabularyStats) -> bool:
    return bool(_ABBREVIATED_TITLE.search(left_context)) and not vocab_stats.is_common_word(word)


def _include_opening_tags(segment: Segment, start: int) -> int:
    """Moves the sentence start `start` to the left of the opening tags that precede it."""
    index = start
    while index and (segment.text[index - 1] == INLINE_TAG_CHAR or segment.text[index - 1].isspace()):
        index -= 1
        if isinstance(tag := segment.markers.get(index), InlineTag):
            is_attached = not tag.opening_name and not segment.text[index - 1].isspace()  # as a footnote mark is
            if tag.closing_name or (is_attached and segment.text[index + 1].isspace()):
                break
            start = index
    return start


def _split_segment(segment: Segment, starts: list[int]) -> Iterator[str | Segment]:
    for start, end in pairwise([0, *starts, len(segment.text)]):
        text_end = start + len(segment.text[start:end].rstrip())
        yield segment.get_slice(start, text_end)
        if end < len(segment.text):
            whitespace = segment.text[text_end:end]
            yield SentenceSeparator(" " if whitespace.strip(" ") else whitespace)


def split_long_sentence(
    sentence: Segment, length_stats: LengthStats, vocab_stats: VocabularyStats
) -> Iterator[str | Segment]:
    """Splits `sentence` at probable sentence or clause boundaries, into chunks of about the mean training length."""
    matches = list(_WORD_WITH_PUNCTUATION.finditer(sentence.text))
    words = [match[0].replace(INLINE_TAG_CHAR, "").replace(PROTECTED_SPAN_CHAR, "a") for match in matches]
    token_offsets = [0, *accumulate(_count_word_tokens(words, vocab_stats))]
    boundary_scores = [0.0, *(_score_boundary(previous, word, vocab_stats) for previous, word in pairwise(words))]
    preferred_length = min(length_stats.mean_source_length, length_stats.max_source_length / MAX_CHUNK_LENGTH_FACTOR)
    max_length = MAX_CHUNK_LENGTH_FACTOR * preferred_length
    chunk_start = 0  # a word index
    starts: list[int] = []

    def count_chunk_tokens(chunk_end: int) -> int:
        return token_offsets[chunk_end] - token_offsets[chunk_start]

    def score_split(chunk_end: int) -> float:
        return boundary_scores[chunk_end] - abs(count_chunk_tokens(chunk_end) - preferred_length) / preferred_length

    while chunk_start < len(words) - 1:
        max_chunk_end = chunk_start + 1
        while max_chunk_end + 1 < len(words) and count_chunk_tokens(max_chunk_end + 1) <= max_length:
            max_chunk_end += 1
        candidates = range(chunk_start + 1, max_chunk_end + 1)
        sentence_start = next((end for end in candidates if boundary_scores[end] >= SENTENCE_BOUNDARY_SCORE), None)
        if sentence_start is None and starts and count_chunk_tokens(len(words)) <= max_length:
            break
        chunk_start = sentence_start or max(candidates, key=score_split)
        starts.append(matches[chunk_start].start())
    return _split_segment(sentence, starts)


def _count_word_tokens(words: list[str], vocab_stats: VocabularyStats) -> Iterator[int]:
    """Estimates the number of tokens that each of `words` has in running text."""
    # A character of an unspaced script may get a word-start token only because it is encoded in isolation.
    adds_word_start_token = len(vocab_stats.vocabulary.encode(["一"])[0]) > 1
    for word, ids in zip(words, vocab_stats.vocabulary.encode(words), strict=True):
        has_extra_token = adds_word_start_token and len(word) < 3 and not word.isascii()
        yield max(len(ids) - 1 if has_extra_token else len(ids), 1)


def _score_boundary(previous_word: str, word: str, vocab_stats: VocabularyStats) -> float:
    """Scores the boundary between two words as a split point; higher is better."""
    if vocab_stats.is_pretokenized:
        uses_sentencepiece = "▁" in vocab_stats.seen_characters
        if previous_word.endswith("@@") or (uses_sentencepiece and not word.startswith("▁")):
            return -9.0  # inside a word
        return CLAUSE_BOUNDARY_SCORE if previous_word in ",;:" else 0.0
    if not word[:1].isalnum():
        return -1.0
    if word.istitle() and not previous_word.istitle() and vocab_stats.is_common_word(word.partition("'")[0]):
        return SENTENCE_BOUNDARY_SCORE
    if previous_word and previous_word[-1] in SENTENCE_TERMINATORS + ",;:，、；：":
        return CLAUSE_BOUNDARY_SCORE
    # The fraction of the word's occurrences that are capitalized estimates how often it starts a sentence.
    capitalized_count = vocab_stats.get_word_count(word.capitalize())
    return capitalized_count / (capitalized_count + vocab_stats.get_word_count(word) + 1)
