"""Tag projection. A tag pair encloses the translation of its source content, and the nesting of pairs is preserved."""

from dataclasses import dataclass, field

import numpy as np
import regex

from fairseq_plugin.pipelines.translation.attempt import TranslationAttempt
from fairseq_plugin.pipelines.translation.parts import CharSpan, InlineTag, has_alphanumeric
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import AlignedTranslation, TargetWord
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import LETTER_OR_DIGIT_PATTERN

MIN_TAG_ATTENTION = 0.4  # a word belongs inside a pair if more than this fraction of its attention is on the content
PUNCTUATION_SCORE = -0.01  # slightly negative, so that a pair encloses punctuation only between words
PROTECTED_SCORE = 100.0  # a pair encloses the protected spans that it enclosed in the source, and no others
QUOTE_PAIRS = ('"', '"'), ("«", "»"), ("“", "”"), ("„", "“"), ("(", ")")
_PREVIOUS_WORD = compile_lazily(rf"(?r){LETTER_OR_DIGIT_PATTERN}+|\w", regex.V1)
_NEXT_WORD = compile_lazily(rf"{LETTER_OR_DIGIT_PATTERN}+|\w", regex.V1)
_LETTER_OR_DIGIT = compile_lazily(LETTER_OR_DIGIT_PATTERN, regex.V1)


@dataclass(eq=False)
class TagNode:
    """A tag pair with its nested tags, or a standalone tag. One tag of a pair may be in another sentence."""

    input_span: CharSpan  # the enclosed text, in the model input
    opening_tag: InlineTag | None = None
    closing_tag: InlineTag | None = None
    standalone_tag: InlineTag | None = None
    children: list[TagNode] = field(default_factory=list)
    start: int = 0  # the index of the first enclosed target word
    end: int = 0  # the index after the last enclosed target word

    @property
    def is_complete_pair(self) -> bool:
        return self.opening_tag is not None and self.closing_tag is not None


def project_tags(attempt: TranslationAttempt, translation: AlignedTranslation) -> list[tuple[int, InlineTag]]:
    """Returns the inline tags of `attempt` in output order, each with the index of the target word that it precedes."""
    root = _build_tag_tree(attempt)
    root.end = len(translation.words)
    projected_tags: list[tuple[int, InlineTag]] = []
    stack: list[TagNode | tuple[int, InlineTag]] = [root]  # nodes to visit, and closing tags to emit after them
    while stack:
        node = stack.pop()
        if not isinstance(node, TagNode):
            projected_tags.append(node)
            continue
        if first_tag := node.opening_tag or node.standalone_tag:
            projected_tags.append((node.start, first_tag))
        if node.closing_tag:
            stack.append((node.end, node.closing_tag))
        _project_children(node, attempt.text, translation)
        stack += sorted(node.children, key=lambda child: (child.start, child.end))[::-1]
    return sorted(projected_tags, key=lambda item: item[0])


def _build_tag_tree(attempt: TranslationAttempt) -> TagNode:
    root = TagNode((0, len(attempt.text)))
    stack = [root]
    open_counts: dict[str, int] = {}  # by pair name

    def pop_node(is_pair: bool) -> TagNode:
        """Closes the innermost node. Unless `is_pair`, its tag becomes standalone and its children move up."""
        node = stack.pop()
        assert node.opening_tag is not None
        open_counts[node.opening_tag.opening_name] -= 1
        if is_pair:
            stack[-1].children.append(node)
        else:
            start = node.input_span[0]
            stack[-1].children += [TagNode((start, start), standalone_tag=node.opening_tag), *node.children]
        return node

    for tag, (offset, _) in zip(attempt.sentence.parts, attempt.input_spans, strict=True):
        if not isinstance(tag, InlineTag):
            continue
        # A symmetric tag, such as a straight quote, can open or close a pair. Its spacing disambiguates it.
        is_spaced_as_opening = tag.opening_name and tag.space_before and not tag.space_after
        is_spaced_as_closing = tag.closing_name and tag.space_after
        if open_counts.get(tag.closing_name) and not is_spaced_as_opening:
            while stack[-1].opening_tag and stack[-1].opening_tag.opening_name != tag.closing_name:
                pop_node(is_pair=False)
            node = pop_node(is_pair=True)
            node.closing_tag = tag
            node.input_span = node.input_span[0], offset
        elif tag.opening_name and not is_spaced_as_closing:
            stack.append(TagNode((offset, len(attempt.text)), opening_tag=tag))
            open_counts[tag.opening_name] = open_counts.get(tag.opening_name, 0) + 1
        elif tag.is_markup and len(stack) == 1:  # the pair was opened in an earlier sentence
            root.children = [TagNode((0, offset), closing_tag=tag, children=root.children)]
        else:
            stack[-1].children.append(TagNode((offset, offset), standalone_tag=tag))
    while stack[-1].opening_tag:
        pop_node(is_pair=stack[-1].opening_tag.is_markup)
    return root


def _project_children(parent: TagNode, source: str, translation: AlignedTranslation) -> None:
    """Sets `start` and `end` of each child of `parent`, within the parent's range. `source` is the model input."""
    if not parent.children:
        return
    is_available = np.zeros(len(translation.words), bool)
    is_available[parent.start : parent.end] = True
    pairs = [child for child in parent.children if not child.standalone_tag]
    # Incomplete pairs come first, since they extend to an edge of the sentence. The others follow by confidence.
    pairs.sort(
        key=lambda pair: (
            pair.is_complete_pair,
            -translation.compute_attention_fraction(pair.input_span).max(initial=0),
        )
    )
    for pair in pairs:
        pair.start, pair.end = _project_pair(pair, parent, is_available, source, translation)
        is_available[pair.start : pair.end] = False
    for child in parent.children:
        if child.standalone_tag:
            index = _project_standalone_tag(child.standalone_tag, child.input_span[0], source, translation)
            child.start = child.end = min(max(index, parent.start), parent.end)


def _project_pair(
    pair: TagNode, parent: TagNode, is_available: np.ndarray, source: str, translation: AlignedTranslation
) -> tuple[int, int]:
    """Returns the range of target words that `pair` encloses. `is_available` masks the words that it may enclose."""
    words = translation.words
    content_start, content_end = pair.input_span
    content = source[content_start:content_end].strip()
    available_indices = np.flatnonzero(is_available).tolist()
    if not available_indices:
        return (parent.end, parent.end) if pair.opening_tag else (parent.start, parent.start)
    if not pair.is_complete_pair:
        boundary = _project_incomplete_pair(pair, source, translation)
        boundary = min(max(boundary, available_indices[0]), available_indices[-1] + 1)
        return (boundary, parent.end) if pair.opening_tag else (parent.start, boundary)
    if not has_alphanumeric(content):
        boundary = _project_offset(content_start, source, translation)
        nearest_index = min([*available_indices, parent.end], key=lambda index: abs(index - boundary))
        return nearest_index, nearest_index

    surrounding_text = source[parent.input_span[0] : content_start] + source[content_end : parent.input_span[1]]
    is_word = np.array([not word.is_punctuation for word in words])
    copy_indices = [index for index in available_indices if words[index].text == content and not content.islower()]
    if protected_range := _find_protected_range(pair, source, translation, available_indices):
        return protected_range
    if len(copy_indices) == 1:
        start = copy_indices[0]
        end = start + 1
    elif has_alphanumeric(surrounding_text):
        word_scores = translation.compute_attention_fraction(pair.input_span) - MIN_TAG_ATTENTION
        attention = translation.sum_attention(pair.input_span)
        for index, word in enumerate(words):
            if (
                " " not in content
                and word.text.lower() == "n"
                and index + 1 < len(words)
                and words[index + 1].text == "'"
            ):
                word_scores[index] = attention[index] = 0  # in French, "pas" or "jamais" translates the negation
            if span := word.protected_source_span:
                word_scores[index] = PROTECTED_SCORE if content_start <= span[0] < content_end else -PROTECTED_SCORE
        start, end = _find_best_range(
            np.where(is_word, word_scores, PUNCTUATION_SCORE),
            np.where(is_word, attention, 0),
            is_available,
        )
        while end < len(words) and is_available[end] and _is_inside_word(words, end):
            end += 1
        while start and is_available[start - 1] and _is_inside_word(words, start) and words[start - 1].text != "'":
            start -= 1
    else:
        start, end = _find_best_range(np.where(is_word, 1.0, PUNCTUATION_SCORE), is_word, is_available)
    # If the source content starts or ends with punctuation, so does the enclosed translation.
    while not content[-1].isalnum() and end < len(words) and is_available[end] and not is_word[end]:
        end += 1
    while not content[0].isalnum() and start and is_available[start - 1] and not is_word[start - 1]:
        start -= 1
    return _include_matching_quotes(start, end, words, is_available)


def _find_protected_range(
    pair: TagNode, source: str, translation: AlignedTranslation, available_indices: list[int]
) -> tuple[int, int] | None:
    """Returns the range of one word if it is the protected span that is the whole content of `pair`."""
    content_start, content_end = pair.input_span
    for index in available_indices:
        if span := translation.words[index].protected_source_span:
            is_inside = content_start <= span[0] and span[1] <= content_end
            if is_inside and not (source[content_start : span[0]] + source[span[1] : content_end]).strip():
                return index, index + 1
    return None


def _include_matching_quotes(
    start: int, end: int, words: list[TargetWord], is_available: np.ndarray
) -> tuple[int, int]:
    """Extends a range of words over an adjacent quotation mark or bracket whose counterpart is inside it."""
    texts = [word.text for word in words[start:end]]
    for opening, closing in QUOTE_PAIRS:
        balance = texts.count(opening) % 2 if opening == closing else texts.count(opening) - texts.count(closing)
        if balance > 0 and end < len(words) and is_available[end] and words[end].text == closing:
            end += 1
        elif balance and start and is_available[start - 1] and words[start - 1].text == opening:
            start -= 1
    return start, end


def _project_incomplete_pair(pair: TagNode, source: str, translation: AlignedTranslation) -> int:
    """Returns the target word index of a tag whose matching tag is in another sentence."""
    offset = pair.input_span[0] if pair.opening_tag else pair.input_span[1]
    if not (translation.words and has_alphanumeric(source[:offset]) and has_alphanumeric(source[offset:])):
        return _project_offset(offset, source, translation)
    scores = np.where(
        [word.is_punctuation for word in translation.words],
        PUNCTUATION_SCORE,
        translation.compute_attention_fraction(pair.input_span) - MIN_TAG_ATTENTION / 2,
    )
    if pair.opening_tag:  # the start of the suffix with the largest sum
        return len(scores) - 1 - int(scores[::-1].cumsum().argmax())
    return int(scores.cumsum().argmax()) + 1


def _is_inside_word(words: list[TargetWord], index: int) -> bool:
    """Returns whether `words[index - 1]` and `words[index]` are parts of one written word, as in "don't"."""
    left, right = words[index - 1], words[index]
    are_word_parts = all(word.text == "'" or _LETTER_OR_DIGIT.match(word.text) for word in (left, right))
    return are_word_parts and not (right.leading_space or left.is_protected or right.is_protected)


def _find_best_range(scores: np.ndarray, attention: np.ndarray, is_available: np.ndarray) -> tuple[int, int]:
    """Returns the range of available words with the largest sum of `scores` (Kadane's algorithm).

    If no sum is positive, returns the range of the one available word with the largest `attention`.
    """
    fallback_index = int(np.where(is_available, attention, -1).argmax())
    best_range = fallback_index, fallback_index + 1
    best_sum = current_sum = 0.0
    start = 0
    for index, score in enumerate(scores):
        current_sum += score
        if not is_available[index] or current_sum <= 0:
            start = index + 1
            current_sum = 0.0
        elif current_sum > best_sum:
            best_range = start, index + 1
            best_sum = current_sum
    return best_range


def _project_offset(offset: int, source: str, translation: AlignedTranslation) -> int:
    """Returns the target word index that corresponds to `offset` in `source`."""
    if not source[:offset].strip():
        return 0
    if not source[offset:].strip():
        return len(translation.words)
    if not has_alphanumeric(source[offset:]):
        return translation.find_trailing_punctuation()
    return translation.find_target_boundary(offset)


def _project_space(offset: int, source: str, translation: AlignedTranslation) -> int:
    """Returns the index of a word that follows a space. A number or a protected span keeps its adjacent space tag."""
    words = translation.words
    previous_word = _PREVIOUS_WORD.search(source, 0, offset)
    anchors = [
        index for index, word in enumerate(words) if (word.protected_source_span or (-1, -1))[0] == offset + 1
    ] + [
        index + 1
        for index, word in enumerate(words)
        if previous_word and word.text == previous_word[0] and word.text.isdecimal()
    ]
    boundary = anchors[0] if anchors else _project_offset(offset, source, translation)
    spaced_indices = [index for index, word in enumerate(words) if word.leading_space]
    if boundary in (0, len(words)) and not has_alphanumeric(source[:offset] if boundary == 0 else source[offset:]):
        return boundary
    return min(spaced_indices, key=lambda index: abs(index - boundary), default=boundary)


def _project_standalone_tag(tag: InlineTag, offset: int, source: str, translation: AlignedTranslation) -> int:
    """Returns the target word index of `tag`. A symbol that is attached to a word follows that word's translation."""
    if tag.is_space:
        return _project_space(offset, source, translation)
    is_punctuation = tag.is_separator or bool(regex.match(r"[\p{P}--[*#%@‰†‡§]]|&", tag.text, regex.V1))
    previous_character = source[offset - 1 : offset]
    is_suffix = not tag.space_before and previous_character.isalnum()
    is_unit = previous_character.isdigit() and bool(regex.match(r"[\p{Sc}%‰°]", tag.text))
    if not is_punctuation and translation.words:
        if (is_suffix or is_unit) and (word := _PREVIOUS_WORD.search(source, 0, offset)):
            return int(translation.sum_attention(word.span()).argmax()) + 1
        next_word_offset = offset + 1 if source.startswith(" ", offset) else offset
        if not tag.space_after and (word := _NEXT_WORD.match(source, next_word_offset)):
            return int(translation.sum_attention(word.span()).argmax())
    return _project_offset(offset, source, translation)
