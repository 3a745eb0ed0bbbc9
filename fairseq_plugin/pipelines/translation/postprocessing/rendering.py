"""Joins the words of a translation and its projected tags into a string."""

from collections.abc import Iterable
from itertools import takewhile

from fairseq_plugin.pipelines.translation.parts import InlineTag
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import TargetWord
from fairseq_plugin.utils.symbols import SENTENCE_TERMINATORS

FRENCH_SPACED_PUNCTUATION = "?!:;"  # only French has a space before these
ELISION_MARKS = "'", "’", "\\'"


def render_sentence(words: list[TargetWord], tags: Iterable[tuple[int, InlineTag]], language: str) -> str:
    """Returns the final sentence. Each of `tags` has the index of the word that it precedes.

    Sets the `final_offset` of each word, and removes from `words` the commas that translate separator tags.
    """
    tags_by_boundary: list[list[InlineTag]] = [[] for _ in range(len(words) + 1)]
    for index, tag in tags:
        tags_by_boundary[index].append(tag)
    for index in reversed(range(len(words))):
        if words[index].text in (",", "，"):
            adjacent_tags = tags_by_boundary[index] + tags_by_boundary[index + 1]
            if any(tag.is_separator for tag in adjacent_tags):
                del words[index]
                tags_by_boundary[index : index + 2] = [adjacent_tags]
    text = ""
    for index, word in enumerate(words):
        boundary_tags = tags_by_boundary[index]
        text += _render_boundary(words, index, boundary_tags, language) if boundary_tags else word.leading_space
        text = text.lstrip(" ")
        word.final_offset = len(text)
        text += word.text
    return (text + _join_tags(tags_by_boundary[-1], language)).strip(" ")


def _join_tags(tags: list[InlineTag], language: str) -> str:
    """Joins consecutive tags with the spacing that they had in the source."""
    text = ""
    for tag in tags:
        allows_space = language == "fr" or tag.text[0] not in FRENCH_SPACED_PUNCTUATION
        if tag.space_before and allows_space and not text.endswith(" "):
            text += " "
        text += tag.text + tag.space_after
    return text


def _render_boundary(words: list[TargetWord], index: int, tags: list[InlineTag], language: str) -> str:
    """Returns the `tags` and spaces before `words[index]`. Words that the model separated remain separated."""
    text = _join_tags(tags, language)
    next_word = words[index]
    if any(tag.is_space for tag in tags):
        return text
    if not next_word.leading_space:
        if index and words[index - 1].text in ELISION_MARKS:  # as in l'<b>homme</b>
            text = text.lstrip()
        is_next_to_punctuation = next_word.is_punctuation or (index > 0 and words[index - 1].is_punctuation)
        return text.rstrip() if is_next_to_punctuation or next_word.text[0] in SENTENCE_TERMINATORS else text
    has_space = any(tag.space_before or tag.space_after for tag in tags) and " " in text
    if has_space or any(tag.is_separator for tag in tags):
        return text
    # The space goes before the first opening tag.
    leading_tags = takewhile(lambda tag: tag.closing_name or not tag.opening_name, tags)
    space_offset = sum(len(tag.text) for tag in leading_tags)
    return f"{text[:space_offset]} {text[space_offset:]}"
