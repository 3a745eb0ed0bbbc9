"""Terminology constraints: source terms, and the target terms that must translate them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import regex

from fairseq_plugin.pipelines.translation.parts import CharSpan, ProtectedSpan, SurrogateType
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import WORD_PATTERN

MAX_ACRONYM_LENGTH = 5
_TOKEN = compile_lazily(rf"{WORD_PATTERN}|\d++|\S", regex.V1)


def _casefold_tokens(tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple(token.casefold() for token in tokens)


class Glossary:
    """A term table. Matching is on whole words, prefers the longest term, and ignores case except in acronyms."""

    def __init__(self, entries: Iterable[tuple[str, str, str]]) -> None:
        """Each of `entries` is a source term, its target term, and the entry's location for error messages."""
        # Case-folded source tokens -> case-sensitive source term -> target term.
        self.terms: dict[tuple[str, ...], dict[str, str]] = {}
        for source, target, location in entries:
            if not all(isinstance(term, str) and normalize_text(term) for term in (source, target)):
                raise InputError(
                    f"{location}: a glossary entry needs both a source term and a target term as non-empty strings, "
                    f"got {source!r} and {target!r}"
                )
            source = normalize_text(source)
            target = " ".join(target.split())
            targets_by_source = self.terms.setdefault(_casefold_tokens(_TOKEN.findall(source)), {})
            if targets_by_source.setdefault(source, target) != target:
                raise InputError(
                    f"{location}: glossary term {source!r} has conflicting target terms "
                    f"{targets_by_source[source]!r} and {target!r}; remove one of the entries"
                )
        self.term_lengths = sorted(set(map(len, self.terms)), reverse=True)  # in tokens
        self.first_tokens = {key[0] for key in self.terms}

    @classmethod
    def from_source(cls, source: GlossarySource, languages: Sequence[str], encoding: str = "utf-8") -> Glossary:
        """Builds a glossary from a mapping, a table or a termbase. `languages` selects the source and the target."""
        if isinstance(source, Glossary):
            return source
        if isinstance(source, Mapping):
            return cls((term, target, f"glossary[{term!r}]") for term, target in source.items())
        from fairseq_plugin.data.readers.corpora import read_terms

        return cls((row.texts[0], row.texts[1], row.location) for row in read_terms(source, languages, encoding))

    def may_match(self, text: str) -> bool:
        """Returns whether `text` contains the first token of any term."""
        return not self.first_tokens.isdisjoint(_casefold_tokens(_TOKEN.findall(text)))

    def find_terms(self, text: str) -> Iterator[tuple[CharSpan, ProtectedSpan]]:
        """Yields the offsets of each non-overlapping source term in `text`, and a span that holds its target term."""
        tokens = list(_TOKEN.finditer(text))
        folded_tokens = _casefold_tokens(token[0] for token in tokens)
        term_end = 0
        for index, token in enumerate(tokens):
            if token.start() < term_end or folded_tokens[index] not in self.first_tokens:
                continue
            for length in self.term_lengths:
                key = folded_tokens[index : index + length]
                if key not in self.terms:
                    continue
                words = [match[0] for match in tokens[index : index + length]]
                targets_by_source = {
                    source: target for source, target in self.terms[key].items() if _has_same_acronyms(source, words)
                }
                if targets_by_source:
                    term_end = tokens[index + len(key) - 1].end()
                    source_term = text[token.start() : term_end]
                    yield (token.start(), term_end), _build_term_span(source_term, targets_by_source)
                    break


def _has_same_acronyms(term: str, words: Sequence[str]) -> bool:
    """Returns whether `words`, which equal `term` apart from case, have its acronyms in upper case: US is not "us"."""
    term_words = _TOKEN.findall(term)
    if term.isupper() and sum(map(str.isalpha, term)) > MAX_ACRONYM_LENGTH:  # a whole entry in capitals
        return True
    return all(
        word == term_word
        for term_word, word in zip(term_words, words, strict=True)
        if term_word.isupper() and 1 < len(term_word) <= MAX_ACRONYM_LENGTH
    )


def _build_term_span(source_term: str, targets_by_source: dict[str, str]) -> ProtectedSpan:
    target_term = targets_by_source.get(source_term) or next(iter(targets_by_source.values()))
    surrogate_type = SurrogateType.NOUN if target_term.islower() else SurrogateType.NAME
    return ProtectedSpan(target_term, surrogate_type, source_term)


GlossarySource = Glossary | Mapping[str, str] | str | os.PathLike[str]
