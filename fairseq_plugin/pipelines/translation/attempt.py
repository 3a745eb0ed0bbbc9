"""One attempt to translate a sentence: its model input, and the check that its protected spans were preserved."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from fairseq_plugin.pipelines.translation.number_matching import match_numbers
from fairseq_plugin.pipelines.translation.parts import (
    AllCapsWord,
    CharSpan,
    InlineTag,
    LanguagePair,
    ProtectedSpan,
    SentencePart,
    get_source_text,
)
from fairseq_plugin.pipelines.translation.preprocessing.preprocess import MAX_WORD_LENGTH, PreprocessedSentence
from fairseq_plugin.pipelines.translation.preprocessing.surrogates import SurrogateSelector, find_surrogate_forms
from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.search.options import SoftConstraints
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import LETTER_PATTERN

# The log-probability bonus for generating a surrogate, in each successive attempt that uses surrogates.
SURROGATE_BONUSES = 2.0, 4.0, 6.0
MAX_RETRIES = len(SURROGATE_BONUSES)
# A span that the model corrupted may have corrupted adjacent words too, so it costs more than any missing surrogate.
MISSING_SPAN_PENALTY = 100
CORRUPT_MARKUP_PENALTY = 1e9  # postprocessing cannot repair a verbatim attempt, so any other attempt is better
INFLECTED_SURROGATE_PENALTY = 0.25
UNTRANSLATED_PENALTY = 0.4
_DIGIT_BEFORE_LETTER = compile_lazily(r"\d(?!st|nd|rd|th|[ap]m|s\b)\p{Ll}")  # as in "250ly"
_DIGITS = compile_lazily(r"\d+")
_LETTER = compile_lazily(LETTER_PATTERN, regex.V1)

Markup = ProtectedSpan | InlineTag


class AttemptPlan(NamedTuple):
    replaced_spans: tuple[ProtectedSpan, ...]  # the spans that get a surrogate
    surrogate_index: int = 0  # selects the surrogates, and their entry in `SURROGATE_BONUSES`


@dataclass
class TranslationAttempt:
    sentence: PreprocessedSentence
    text: str  # the model input
    input_spans: list[CharSpan] = field(default_factory=list)  # the span in `text` of each of `sentence.parts`
    surrogates: dict[ProtectedSpan, str] = field(default_factory=dict)
    soft_constraints: SoftConstraints = SoftConstraints()
    is_verbatim: bool = False  # whether `text` contains the sentence's markup, which the model has to copy
    is_as_is: bool = False  # whether the model output is final, as under --as-is
    languages: LanguagePair = LanguagePair()
    ids: list[int] = field(default_factory=list)  # the encoded `text`
    hypotheses: list[Hypothesis] = field(default_factory=list)

    def get_protected_spans(self) -> dict[ProtectedSpan, CharSpan]:
        """Returns the span in `text` of each protected span."""
        return {
            part: input_span
            for part, input_span in zip(self.sentence.parts, self.input_spans, strict=True)
            if isinstance(part, ProtectedSpan)
        }

    def find_markup_copies(self, translation: str) -> dict[Markup, CharSpan] | None:
        """Returns the span in `translation` of the markup of a verbatim attempt, or None if any of it is corrupt.

        Tags must keep their order, and the spacing on their inner side. Protected spans may be reordered.
        """
        markup = get_markup(self.sentence) if self.is_verbatim else []
        copies: dict[Markup, CharSpan] = {}
        for text in sorted({part.text for part in markup}, key=len, reverse=True):
            parts = [part for part in markup if part.text == text]
            pattern = regex.escape(text)
            if isinstance(parts[0], ProtectedSpan):
                pattern = (r"(?<!\w)" if text[0].isalnum() else "") + pattern + r"(?![\w/]|[.-]\w)"
            spans = [match.span() for match in regex.finditer(pattern, translation)]
            if len(spans) != len(parts):
                return None
            copies.update(zip(parts, spans, strict=True))
            translation = _mask_spans(translation, spans)
        tags = [part for part in markup if isinstance(part, InlineTag)]
        if any(copies[left] > copies[right] for left, right in pairwise(tags)):
            return None
        if not all(_has_source_spacing(tag, copies[tag], translation) for tag in tags):
            return None
        return copies

    def match_numbers(self, translation: str) -> dict[ProtectedSpan, CharSpan | None]:
        """Returns the span in `translation` of each number that has no surrogate and that the model preserved."""
        input_spans = self.get_protected_spans()
        numbers = [span for span in input_spans if span.is_number and span not in self.surrogates]
        if not numbers:
            return {}
        translation = _mask_spans(translation, list((self.find_markup_copies(translation) or {}).values()))
        matches = match_numbers(self.text, [input_spans[span] for span in numbers], translation, self.languages)
        return {numbers[index]: output_span for index, output_span in matches.items()}

    def find_missing_spans(self, translation: str) -> list[ProtectedSpan]:
        """Returns, in source order, the spans whose `source_text` the model read, and that `translation` lacks."""
        spans = [span for span in self.get_protected_spans() if span.source_text and span not in self.surrogates]
        preserved_numbers = self.match_numbers(translation)

        def is_preserved(span: ProtectedSpan) -> bool:
            if span.is_number:
                return span in preserved_numbers
            expected_count = sum(other.text == span.text for other in spans)
            return count_word(span.text, translation, allow_initial_capital=True) == expected_count

        return [span for span in spans if not is_preserved(span)]

    def count_violations(self, translation: str) -> float:
        """Returns a weighted count of surrogates and protected spans that `translation` lacks, repeats or corrupts."""
        if self.find_markup_copies(translation) is None:
            return CORRUPT_MARKUP_PENALTY
        words = list(self.surrogates.values())
        violation_count = 0.0
        for word in set(words):
            exact_count = count_word(word, translation)
            form_count = exact_count if word.isdecimal() else len(find_surrogate_forms(word, translation))
            violation_count += abs(form_count - words.count(word))
            violation_count += INFLECTED_SURROGATE_PENALTY * max(form_count - exact_count, 0)
        if any(map(str.isdecimal, words)):
            for pattern in (_DIGIT_BEFORE_LETTER, _DIGITS):
                violation_count += max(len(pattern.findall(translation)) - len(pattern.findall(self.text)), 0) / 2
        if words and translation == self.text:
            violation_count += UNTRANSLATED_PENALTY
        return violation_count + MISSING_SPAN_PENALTY * len(self.find_missing_spans(translation))

    def plan_retries(self, translation: str) -> list[AttemptPlan]:
        """Returns the retries for this first attempt, whose output is `translation`. Each changes the input more."""
        spans = tuple(self.get_protected_spans())
        missing_spans = self.find_missing_spans(translation)
        failed_spans = tuple(span for span in spans if not span.source_text or span in missing_spans)
        plans = [AttemptPlan(failed_spans, 0), AttemptPlan(spans if missing_spans else failed_spans, 1)]
        plans.append(AttemptPlan(spans, 2))
        if not self.is_verbatim and not missing_spans:
            del plans[0]  # it equals this attempt
        return plans if spans else plans[:1]


def get_markup(sentence: PreprocessedSentence) -> list[Markup]:
    """Returns the inline tags of `sentence`, and the protected spans that the translation must contain literally."""
    return [
        part
        for part in sentence.parts
        if isinstance(part, InlineTag) or (isinstance(part, ProtectedSpan) and not part.source_text)
    ]


def _mask_spans(text: str, spans: list[CharSpan]) -> str:
    for start, end in spans:
        text = text[:start] + "\0" * (end - start) + text[end:]
    return text


def _has_source_spacing(tag: InlineTag, span: CharSpan, translation: str) -> bool:
    """Returns whether the copy of `tag` at `span` has gained no space on a side that can face its content."""
    start, end = span
    gained_space_before = not tag.space_before and translation[:start].endswith(" ")
    gained_space_after = not tag.space_after and translation.startswith(" ", end)
    is_opening_only = tag.opening_name and not tag.closing_name
    is_closing_only = tag.closing_name and not tag.opening_name
    return not ((gained_space_before and not is_opening_only) or (gained_space_after and not is_closing_only))


def count_word(word: str, text: str, allow_initial_capital: bool = False) -> int:
    """Counts whole-word occurrences of `word` in `text`.

    With `allow_initial_capital`, the capitalized `word` at the start of `text` also counts.
    """
    if allow_initial_capital and text[1:].startswith(word[1:]) and text[:1].lower() == word[0]:
        text = word[0] + text[1:]
    count = 0
    start = text.find(word)
    while start >= 0:
        end = start + len(word)
        left_context = text[max(start - 2, 0) : start]
        right_context = text[end : end + 2]
        if word.isdecimal():
            is_substring = regex.search(r"\d[.,:]?$", left_context) or regex.match(r"[.,:]?\d", right_context)
        else:
            is_substring = _LETTER.match(left_context[-1:]) or _LETTER.match(right_context)
        if not is_substring:
            count += 1
        start = text.find(word, end)
    return count


def can_copy_markup(sentence: PreprocessedSentence, vocab_stats: VocabularyStats) -> bool:
    """Returns whether `sentence` has markup, all in characters that are frequent in the model's training data."""
    markup = get_markup(sentence)
    has_tags = any(isinstance(part, InlineTag) for part in markup)
    if not markup or not vocab_stats.splits_words or (has_tags and sentence.added_terminal_punctuation):
        return False
    return all(
        len(part.text) <= MAX_WORD_LENGTH and vocab_stats.is_frequent_symbol(part.text.replace(" ", ""))
        for part in markup
    )


def build_verbatim_attempt(sentence: PreprocessedSentence, languages: LanguagePair) -> TranslationAttempt:
    """Builds a model input that has the markup of `sentence` as it is in the source. The caller sets `ids`."""
    texts = list(map(get_source_text, sentence.parts))
    input_spans = list(pairwise(accumulate(map(len, texts), initial=0)))
    model_input = "".join(texts) + sentence.added_terminal_punctuation
    return TranslationAttempt(sentence, model_input, input_spans, is_verbatim=True, languages=languages)


def build_attempt(
    sentence: PreprocessedSentence,
    languages: LanguagePair,
    surrogate_selector: SurrogateSelector,
    plan: AttemptPlan | None = None,
) -> TranslationAttempt:
    """Builds a model input without inline tags, and with the surrogates of `plan`. The caller sets `ids`.

    By default, only the protected spans that have no `source_text` get a surrogate.
    """
    if plan is None:
        plan = AttemptPlan(tuple(part for part in get_markup(sentence) if isinstance(part, ProtectedSpan)))
    spans = list(plan.replaced_spans)
    selected = []
    if spans:
        text = " ".join(
            get_source_text(part) for part in sentence.parts if isinstance(part, str | AllCapsWord | ProtectedSpan)
        )
        selected = surrogate_selector.select_surrogates(spans, text, plan.surrogate_index)
    target_ids = [surrogate.target_id for surrogate in selected]
    unique_ids = [id_ for id_ in target_ids if id_ is not None and target_ids.count(id_) == 1]
    # A pretrained model copies a name unaided, and a bonus would make it generate the name too early.
    needs_bonus = plan.surrogate_index or any(span.is_number for span in spans)
    bonus = (
        SURROGATE_BONUSES[plan.surrogate_index]
        if unique_ids and (needs_bonus or not surrogate_selector.has_estimated_counts)
        else 0.0
    )
    soft_constraints = SoftConstraints(unique_ids, bonus)
    surrogates = {span: surrogate.word for span, surrogate in zip(spans, selected, strict=True)}
    model_input, input_spans = _build_model_input(sentence, surrogates, surrogate_selector.source_stats)
    return TranslationAttempt(sentence, model_input, input_spans, surrogates, soft_constraints, languages=languages)


def _build_model_input(
    sentence: PreprocessedSentence, surrogates: dict[ProtectedSpan, str], vocab_stats: VocabularyStats
) -> tuple[str, list[CharSpan]]:
    """Returns the model input, and the span of each part in it. Spaces and inline tags have empty spans."""
    text = ""
    input_spans = []
    skipped_parts: list[SentencePart] = []  # the spaces and inline tags since `previous_part`
    previous_part: SentencePart = ""
    for part in sentence.parts:
        if isinstance(part, InlineTag) or part == " ":
            skipped_parts.append(part)
            input_spans.append((len(text), len(text)))
            continue
        if isinstance(part, str):
            part_text = part
        elif isinstance(part, AllCapsWord):
            part_text = part.text
        else:
            part_text = surrogates.get(part, part.source_text)
        if text:
            needs_space = _needs_space(previous_part, part, surrogates)
            text += _build_separator(text[-1], skipped_parts, part_text[0], needs_space, vocab_stats)
        input_spans.append((len(text), len(text) + len(part_text)))
        text += part_text
        skipped_parts = []
        previous_part = part
    return text + sentence.added_terminal_punctuation, input_spans


def _needs_space(left: SentencePart, right: SentencePart, surrogates: dict[ProtectedSpan, str]) -> bool:
    """A surrogate name must not merge with an adjacent word. A number may keep its suffix, as in 19e."""
    if isinstance(left, ProtectedSpan) and isinstance(right, ProtectedSpan):
        return True
    span = left if isinstance(left, ProtectedSpan) else right
    return isinstance(span, ProtectedSpan) and span in surrogates and not surrogates[span].isdecimal()


def _build_separator(
    left_char: str, skipped_parts: list[SentencePart], right_char: str, needs_space: bool, vocab_stats: VocabularyStats
) -> str:
    """Returns the model input between two characters that the spaces and tags `skipped_parts` separate."""
    symbols = [part for part in skipped_parts if isinstance(part, InlineTag) and not part.is_markup]
    is_between_words = left_char.isalnum() and right_char.isalnum()
    comma = ""
    if symbols and is_between_words and any(symbol.is_separator for symbol in symbols):
        comma = next(filter(vocab_stats.is_frequent_symbol, ",，"), "")
    if not vocab_stats.splits_words:
        return f" {comma} " if comma else " "
    if comma:
        return ", " if comma == "," else comma
    if (is_between_words and (symbols or needs_space)) or any(symbol.is_space for symbol in symbols):
        return " "
    return " " if " " in skipped_parts and not (symbols and right_char in ".,") else ""
