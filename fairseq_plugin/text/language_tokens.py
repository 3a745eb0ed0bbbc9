"""The tokens that select a multilingual model's languages. A new language follows the format of the existing ones."""

from collections.abc import Sequence
from dataclasses import replace

from fairseq_plugin.checkpoint.inference_config import (
    EOS_SYMBOL,
    SOURCE_LANGUAGE_PLACEHOLDER,
    TARGET_LANGUAGE_PLACEHOLDER,
    InferenceConfig,
)
from fairseq_plugin.text.languages import (
    TEXT_TO_TEXT,
    Direction,
    get_english_name,
    is_text_to_text,
    match_language_codes,
)
from fairseq_plugin.text.tokenizers import Tokenizer
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import SPECIAL_SYMBOLS, UNK

SymbolsByLanguage = dict[str, list[str]]
# A short input may have a long output, so `evaluate` and fairseq's commands allow at least the length of `generate`.
TEXT_TO_TEXT_GENERATION_DEFAULTS = {"beam": 5, "max_len_a": 3, "max_len_b": 255}


def _add_language(languages: SymbolsByLanguage, code: str, tokenizer: Tokenizer) -> SymbolsByLanguage:
    """Returns `languages` with an entry for `code`, unless it has one or is empty (accepts any language)."""
    matches = match_language_codes(code, languages)
    if len(matches) > 1:
        raise InputError(f"language code {code} is ambiguous for this model; use one of {', '.join(matches)}")
    if matches or not languages:
        return languages
    if not any(languages.values()):
        return {**languages, code: []}
    existing_code, symbols = next(iter(languages.items()))
    if len(symbols) == 1 and existing_code in symbols[0].replace("▁", "").strip("_<>[]").split():
        # The model uses one token per language, such as __fr__.
        return {**languages, code: [symbols[0].replace(existing_code, code)]}
    # The model uses language names, as in "translate English to French:".
    suffix = ":" if tokenizer.detokenize(symbols).endswith(":") else ""
    (pieces,) = tokenizer.tokenize([get_english_name(code) + suffix])
    return {**languages, code: [piece for piece in pieces if piece != SPECIAL_SYMBOLS[UNK]]}


def _retain_or_replace_languages(existing: SymbolsByLanguage, requested: SymbolsByLanguage) -> SymbolsByLanguage:
    """A model without language tokens cannot distinguish its previous languages from new ones, which replace them."""
    if not existing or all(match_language_codes(code, existing) for code in requested):
        return existing
    return requested


def _convert_to_text_to_text(inference_config: InferenceConfig) -> InferenceConfig:
    """Removes the language tokens, T5's task prefix and the generation settings, which belong to the previous task."""
    placeholders = {SOURCE_LANGUAGE_PLACEHOLDER, TARGET_LANGUAGE_PLACEHOLDER}
    source_prefix, decoder_start = inference_config.source_prefix, inference_config.decoder_start
    return replace(
        InferenceConfig.from_defaults("translator", list(TEXT_TO_TEXT), is_classifier=False),
        source_prefix=source_prefix if placeholders.isdisjoint(source_prefix) else [],
        source_suffix=[symbol for symbol in inference_config.source_suffix if symbol not in placeholders],
        decoder_start=EOS_SYMBOL if decoder_start in placeholders else decoder_start,
        forced_prefix=[symbol for symbol in inference_config.forced_prefix if symbol not in placeholders],
        suppressed_symbols=inference_config.suppressed_symbols,
        masked_symbols=inference_config.masked_symbols,
        generation_defaults=dict(TEXT_TO_TEXT_GENERATION_DEFAULTS),
        length_stats=inference_config.length_stats,
    )


def add_directions(
    inference_config: InferenceConfig, directions: Sequence[Direction], tokenizer: Tokenizer
) -> InferenceConfig:
    """Returns `inference_config` with the languages and language tokens needed to train on `directions`."""
    if not directions:
        return inference_config
    if all(map(is_text_to_text, directions)):
        return _convert_to_text_to_text(inference_config)
    source_languages = inference_config.source_languages
    target_languages = inference_config.target_languages
    requested_sources: SymbolsByLanguage = {source: [] for source, _ in directions}
    requested_targets: SymbolsByLanguage = {target: [] for _, target in directions}
    if inference_config.has_language_tokens():
        for code in requested_sources:
            source_languages = _add_language(source_languages, code, tokenizer)
        for code in requested_targets:
            target_languages = _add_language(target_languages, code, tokenizer)
    elif len(requested_targets) > 1:  # a token before the source selects the target language
        source_languages = requested_sources
        target_languages = {code: [f"__{code}__"] for code in requested_targets}
        inference_config = replace(
            inference_config,
            source_prefix=[TARGET_LANGUAGE_PLACEHOLDER, *inference_config.source_prefix],
            directions=list(map("-".join, directions)),
        )
    else:
        source_languages = _retain_or_replace_languages(source_languages, requested_sources)
        target_languages = _retain_or_replace_languages(target_languages, requested_targets)
    inference_config = replace(inference_config, source_languages=source_languages, target_languages=target_languages)
    if inference_config.directions:
        new_directions = ["-".join(resolve_language_codes(inference_config, direction)) for direction in directions]
        inference_config.directions = list(dict.fromkeys([*inference_config.directions, *new_directions]))
    return inference_config


def resolve_language_codes(inference_config: InferenceConfig, direction: Sequence[str]) -> list[str]:
    """Returns the source and target codes of `direction` as `inference_config` spells them.

    A code that is empty, or that `inference_config` does not list, resolves to "".
    """
    sides = inference_config.source_languages, inference_config.target_languages
    return [
        next(iter(match_language_codes(code, languages)), "") if code else ""
        for code, languages in zip(direction, sides, strict=True)
    ]


def get_language_symbols(inference_config: InferenceConfig) -> list[str]:
    """Returns the symbols of all source and target languages, without duplicates."""
    sides = inference_config.source_languages, inference_config.target_languages
    return list(dict.fromkeys(symbol for side in sides for symbols in side.values() for symbol in symbols))


def add_language_symbols(vocabularies: Vocabularies, inference_config: InferenceConfig) -> list[str]:
    """Appends the language symbols missing from the source vocabulary to both vocabularies, and returns them."""
    source_symbols = vocabularies.source.symbols
    new_symbols = [symbol for symbol in get_language_symbols(inference_config) if symbol not in source_symbols]
    for vocabulary in filter(None, (vocabularies.source, vocabularies.target)):
        vocabulary.symbols += new_symbols
        vocabulary.counts += [0] * len(new_symbols)
    return new_symbols
