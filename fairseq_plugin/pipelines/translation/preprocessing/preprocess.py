"""Splits a sentence into parts: truecased text for the model, protected spans and inline tags."""

import unicodedata
from dataclasses import dataclass, field, replace
from itertools import pairwise

import regex

from fairseq_plugin.pipelines.translation import casing
from fairseq_plugin.pipelines.translation.casing import CaseStyle
from fairseq_plugin.pipelines.translation.parts import (
    AllCapsWord,
    CharSpan,
    InlineTag,
    ProtectedSpan,
    SentencePart,
    SurrogateType,
)
from fairseq_plugin.pipelines.translation.preprocessing.mnemonics import Mnemonic
from fairseq_plugin.pipelines.translation.preprocessing.segment import INLINE_TAG_CHAR, PROTECTED_SPAN_CHAR, Segment
from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.symbols import SENTENCE_TERMINATORS
from fairseq_plugin.utils.word_patterns import LETTER_OR_DIGIT_PATTERN, LETTER_PATTERN, NUMBER_PATTERN, WORD_PATTERN

MAX_WORD_LENGTH = 100  # characters; a longer word is a key or a hash
OPENING_BRACKETS = dict(zip(")]}>»›”」』）》】", "([{<«‹“「『（《【", strict=True))  # by closing bracket
SEPARATORS = ",;:/|–—―&→·•，、；："
DIALOGUE_DASHES = "-", "–", "—"

_EMOJI_SUFFIX = r"(?:[\p{M}\p{Emoji_Modifier}\U000e0020-\U000e007f]|\u200d\p{Extended_Pictographic})*+"
# A flag emoji, a temperature unit, a run of one symbol, a run of underscores, or any other character.
_SYMBOL = rf"\p{{RI}}{{2}}|°[CF]\b|(?P<symbol>[^\w\s])(?P=symbol)*+{_EMOJI_SUFFIX}|_++|\S"
_MARKER_OR_SPACE = rf"(?P<marker>[{PROTECTED_SPAN_CHAR}{INLINE_TAG_CHAR}])|(?P<space>\s++)"
# An alphanumeric code such as COVID-19, A380 or 4x4, but not a time such as 18h45, or an area such as 47km2.
_CODE = rf"(?:\p{{Lu}}{{2,9}}+-|(?!\d++(?:h\d|[kcm]?m[23]\b))\d{{0,9}}+{LETTER_PATTERN}++)\d{LETTER_OR_DIGIT_PATTERN}*+"
# The tokens for a subword vocabulary.
_TOKEN = compile_lazily(
    rf"{_MARKER_OR_SPACE}|(?P<code>{_CODE})|(?P<number>{NUMBER_PATTERN})|(?P<word>{WORD_PATTERN})|{_SYMBOL}", regex.V1
)
# The tokens for a word-level vocabulary, and the subtokens of one that is out of vocabulary.
_SPACE_DELIMITED_TOKEN = compile_lazily(rf"{_MARKER_OR_SPACE}|[^\s{PROTECTED_SPAN_CHAR}{INLINE_TAG_CHAR}]++")
_SUBTOKEN = compile_lazily(rf"(?P<number>{NUMBER_PATTERN}(?!\w))|(?P<word>\w++(?:['.-]\w++)*+)|{_SYMBOL}")
_PRETOKENIZED_TOKEN = compile_lazily(r"\s+|\S+")
# A model omits these even if they are in its vocabulary: they are more often markup or decoration than language.
_DECORATION = compile_lazily(r"[*_~^`|\\<>\[\]{}#\p{Emoji_Presentation}\p{C}]|.\ufe0f|(.)\1{3}")
_ZERO_WIDTH_JOINER = compile_lazily(r"[\u200c\u200d]")
_SCRIPT_WITHOUT_JOINERS = compile_lazily(r"[\p{Latin}\p{Cyrillic}\p{Greek}]")


class _Word(str):
    """A word for the model input that has not been truecased yet."""


@dataclass
class PreprocessedSentence:
    """A sentence as a list of parts. The list is empty if the whole line is passed to the model unchanged."""

    parts: list[SentencePart] = field(default_factory=list)
    source_spans: list[CharSpan] = field(default_factory=list)  # the span of each part in the source line
    case_style: CaseStyle = CaseStyle.SENTENCE
    added_terminal_punctuation: str = ""  # appended to the model input if the sentence has no terminator
    escaped_quotes: str = ""  # the quotation marks that the source line escapes with a backslash
    mnemonic: Mnemonic | None = None

    def has_words(self) -> bool:
        """Returns whether any letter remains for the model to translate."""
        texts = (
            part if isinstance(part, str) else part.text for part in self.parts if isinstance(part, str | AllCapsWord)
        )
        return any(character.isalpha() for text in texts for character in text)

    def needs_postprocessing(self) -> bool:
        return (
            self.case_style is not CaseStyle.SENTENCE
            or bool(self.added_terminal_punctuation or self.escaped_quotes or self.mnemonic)
            or not all(isinstance(part, str) for part in self.parts)
        )


def preprocess_sentence(segment: Segment, vocab_stats: VocabularyStats) -> PreprocessedSentence:
    """Splits the one-sentence `segment` into parts. `vocab_stats` describes the source vocabulary."""
    if vocab_stats.is_pretokenized:
        return _split_pretokenized(segment, vocab_stats)
    parts, source_spans = _merge_protected_spans(*_split_parts(segment, vocab_stats))
    first_text_index = next((index for index, part in enumerate(parts) if _is_text(part)), 0)
    if parts and parts[first_text_index] in DIALOGUE_DASHES:
        parts[first_text_index] = InlineTag(str(parts[first_text_index]))
    _record_tag_spacing(parts)
    case_style = casing.detect_case_style(_get_standalone_words(parts), vocab_stats)
    added_terminal_punctuation = _add_terminal_punctuation(parts, vocab_stats)
    first_word_index = next((index for index, part in enumerate(parts) if isinstance(part, _Word | ProtectedSpan)), 0)
    if case_style is CaseStyle.LOWER and not isinstance(parts[first_word_index], _Word):
        case_style = CaseStyle.SENTENCE
    truecased_parts = [
        _truecase_part(part, case_style, index == first_word_index, vocab_stats) if isinstance(part, _Word) else part
        for index, part in enumerate(parts)
    ]
    return PreprocessedSentence(truecased_parts, source_spans, case_style, added_terminal_punctuation)


def _get_standalone_words(parts: list[SentencePart]) -> list[str]:
    """Returns the words of `parts`, except the suffixes of protected spans, such as that of 2nd."""
    return [
        part
        for previous_part, part in pairwise(["", *parts])
        if isinstance(part, _Word) and not (isinstance(previous_part, ProtectedSpan) and part.islower())
    ]


def _is_text(part: SentencePart) -> bool:
    return not isinstance(part, InlineTag) and part != " "


def _split_pretokenized(segment: Segment, vocab_stats: VocabularyStats) -> PreprocessedSentence:
    sentence = PreprocessedSentence()
    for match in _PRETOKENIZED_TOKEN.finditer(segment.text):
        token = match[0]
        is_unknown = not token.isspace() and not vocab_stats.is_in_vocabulary(token)
        sentence.parts.append(ProtectedSpan(token) if is_unknown else token)
        sentence.source_spans.append(segment.offsets.get_source_span(*match.span()))
    return sentence


def _split_parts(segment: Segment, vocab_stats: VocabularyStats) -> tuple[list[SentencePart], list[CharSpan]]:
    """Returns the parts of `segment`, and the span of each part in the source line."""
    parts: list[SentencePart] = []
    source_spans: list[CharSpan] = []

    def append_part(part: SentencePart, start: int, end: int) -> None:
        parts.append(part)
        source_spans.append(segment.offsets.get_source_span(start, end))

    for token in (_TOKEN if vocab_stats.splits_words else _SPACE_DELIMITED_TOKEN).finditer(segment.text):
        start, end = token.span()
        if token.lastgroup == "marker":
            append_part(segment.markers[start], start, end)
        elif token.lastgroup == "space":
            append_part(" ", start, end)
        elif vocab_stats.splits_words:
            if (part := _classify_token(token, vocab_stats)) is not None:
                append_part(part, start, end)
        elif vocab_stats.is_in_vocabulary(token[0]) and not token[0].isdecimal():
            append_part(_Word(token[0]) if token[0][0].isalpha() else token[0], start, end)
        else:
            for subtoken in _SUBTOKEN.finditer(segment.text, start, end):
                if (part := _classify_token(subtoken, vocab_stats)) is not None:
                    # A word-level model needs spaces around each token. They share the token's source span.
                    for padded_part in (" ", part, " ") if isinstance(part, str) else (part,):
                        append_part(padded_part, *subtoken.span())
    return parts, source_spans


def _classify_token(token: regex.Match[str], vocab_stats: VocabularyStats) -> SentencePart | None:
    """Returns the part for a match of `_TOKEN` or `_SUBTOKEN`, or None for a stray zero-width joiner."""
    text = token[0]
    if token.lastgroup == "word":
        word = _ZERO_WIDTH_JOINER.sub("", text) if not text.isascii() and _SCRIPT_WITHOUT_JOINERS.match(text) else text
        is_encodable = len(word) <= MAX_WORD_LENGTH and any(
            map(vocab_stats.is_in_vocabulary, (word, word.lower(), word.capitalize()))
        )
        return _Word(word) if is_encodable else ProtectedSpan(text)
    if token.lastgroup in ("number", "code"):
        surrogate_type = SurrogateType.NUMBER if token.lastgroup == "number" else SurrogateType.NAME
        return ProtectedSpan(text, surrogate_type, source_text=text if len(text) <= MAX_WORD_LENGTH else "")
    if vocab_stats.is_frequent_symbol(text) and not _DECORATION.match(text):
        return text
    if not _ZERO_WIDTH_JOINER.sub("", text):
        return None
    is_quote = text[0] in "*_~\"'`„" and len(text) <= 3
    opening_name = text if is_quote or text in OPENING_BRACKETS.values() else ""
    closing_name = OPENING_BRACKETS.get(text, text if is_quote else "")
    return InlineTag(text, opening_name, closing_name, is_separator=text in SEPARATORS)


def _merge_protected_spans(
    parts: list[SentencePart], source_spans: list[CharSpan]
) -> tuple[list[SentencePart], list[CharSpan]]:
    """Merges protected spans that only spaces or punctuation separate, so that they need one surrogate.

    Examples are "%s/%s", and a phrase in a script that the vocabulary lacks. Spans with a `source_text` are not merged.
    """
    merged_parts: list[SentencePart] = []
    merged_source_spans: list[CharSpan] = []
    open_index: int | None = None  # in `merged_parts`, of the protected span that the next one would extend
    for part, source_span in zip(parts, source_spans, strict=True):
        if isinstance(part, ProtectedSpan) and not part.source_text:
            if open_index is not None:
                run = [*merged_parts[open_index:], part]
                part = ProtectedSpan("".join(item if isinstance(item, str) else item.text for item in run))
                source_span = merged_source_spans[open_index][0], source_span[1]
                del merged_parts[open_index:], merged_source_spans[open_index:]
            open_index = len(merged_parts)
        elif open_index is not None and not (type(part) is str and part in " /-."):
            open_index = None
        merged_parts.append(part)
        merged_source_spans.append(source_span)
    return merged_parts, merged_source_spans


def _get_space(parts: list[SentencePart], index: int) -> str:
    return " " if 0 <= index < len(parts) and parts[index] == " " else ""


def _record_tag_spacing(parts: list[SentencePart]) -> None:
    """Sets `space_before` and `space_after` of each inline tag in `parts`."""
    for index, part in enumerate(parts):
        if isinstance(part, InlineTag):
            space_before = _get_space(parts, index - 1)
            space_after = _get_space(parts, index + 1)
            parts[index] = replace(part, space_before=space_before, space_after=space_after)


def _add_terminal_punctuation(parts: list[SentencePart], vocab_stats: VocabularyStats) -> str:
    """Returns the terminator to append to a sentence fragment, and converts its trailing separator to an inline tag.

    A model that was trained only on complete sentences translates fragments poorly.
    """
    last_index = next((index for index in reversed(range(len(parts))) if _is_text(parts[index])), None)
    if last_index is None or not vocab_stats.terminal_punctuation:
        return ""
    last_part = parts[last_index]
    if type(last_part) is str and last_part in SEPARATORS:
        parts[last_index] = InlineTag(last_part, space_after=_get_space(parts, last_index + 1))
    elif isinstance(last_part, str) and _is_punctuation(last_part[-1]):
        return ""
    return vocab_stats.terminal_punctuation


def _is_punctuation(character: str) -> bool:
    return character in SENTENCE_TERMINATORS or unicodedata.category(character).startswith("P")


def _truecase_part(part: _Word, case_style: CaseStyle, is_first: bool, vocab_stats: VocabularyStats) -> SentencePart:
    word = str(part)
    is_all_caps = case_style is not CaseStyle.UPPER and casing.is_all_caps(word, vocab_stats)
    if is_all_caps or case_style in (CaseStyle.UPPER, CaseStyle.TITLE) or not vocab_stats.is_in_vocabulary(word):
        word = casing.truecase_word(word, vocab_stats)
    if is_first and (word != part or (case_style is CaseStyle.LOWER and not vocab_stats.supports_any_case)):
        word = casing.capitalize_first_word(word, vocab_stats)
    return AllCapsWord(word) if is_all_caps else word
