"""Resolves a translation direction, and converts an InferenceConfig's special tokens to ids for it."""

from collections.abc import Mapping, Sequence

from fairseq_plugin.checkpoint.inference_config import (
    SOURCE_LANGUAGE_PLACEHOLDER,
    TARGET_LANGUAGE_PLACEHOLDER,
    InferenceConfig,
)
from fairseq_plugin.text.language_tokens import resolve_language_codes
from fairseq_plugin.text.languages import get_base_language, match_language_codes
from fairseq_plugin.text.vocabulary import Vocabularies, Vocabulary
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import UNK, SpecialTokenIds

MAX_LISTED_LANGUAGES = 12


def resolve_direction(
    inference_config: InferenceConfig, vocabularies: Vocabularies, source: str | None, target: str | None
) -> list[str]:
    """Returns the model's codes for the `source` and `target` languages. One that is None gets the model's default."""
    default_source, default_target = vocabularies.languages or ["", ""]
    direction = [
        _resolve_language("--source-lang", source, inference_config.source_languages, default_source),
        _resolve_language("--target-lang", target, inference_config.target_languages, default_target),
    ]
    if not inference_config.directions or "-".join(direction) in inference_config.directions:
        return direction

    # If exactly one language was requested, the other need not be the default.
    candidates = []
    if bool(source) != bool(target):
        side = 0 if source else 1
        trained_directions = (name.split("-") for name in inference_config.directions)
        candidates = [candidate for candidate in trained_directions if candidate[side] == direction[side]]
    if not candidates:
        raise InputError(
            f"this model was not trained for {'-'.join(direction)}; set --source-lang and --target-lang to one of "
            f"{', '.join(inference_config.directions)}"
        )
    if source and len(candidates) > 1:
        targets = ", ".join(candidate[1] for candidate in candidates)
        raise InputError(f"--source-lang {source} has several target languages; choose --target-lang from {targets}")
    return candidates[0]


def _resolve_language(flag: str, requested: str | None, supported: Mapping[str, object], default: str) -> str:
    code = requested or default
    if not supported:
        return code
    matches = match_language_codes(code, supported) if code else list(supported)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"this model is multilingual; choose {flag} from {_format_languages(matches)}")
    other_scripts = [other for other in supported if get_base_language(other) == get_base_language(code)]
    alternatives = _format_languages(other_scripts or list(supported))
    raise InputError(f"{flag} {code} is not a language of this model; expected one of {alternatives}")


def _format_languages(codes: Sequence[str]) -> str:
    text = ", ".join(codes[:MAX_LISTED_LANGUAGES])
    omitted_count = len(codes) - MAX_LISTED_LANGUAGES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def build_special_token_ids(
    inference_config: InferenceConfig, vocabularies: Vocabularies, direction: Sequence[str] = ()
) -> SpecialTokenIds:
    """Returns the special token ids for `direction`, the model's (source, target) codes, or for its default."""
    source, target = direction or resolve_language_codes(inference_config, vocabularies.languages or ["", ""])
    language_tokens = {
        SOURCE_LANGUAGE_PLACEHOLDER: inference_config.source_languages.get(source, []),
        TARGET_LANGUAGE_PLACEHOLDER: inference_config.target_languages.get(target, []),
    }

    def encode_symbols(symbols: list[str], vocabulary: Vocabulary) -> list[int]:
        return [vocabulary.get_id(piece) for symbol in symbols for piece in language_tokens.get(symbol, [symbol])]

    target_vocabulary = vocabularies.target or vocabularies.source
    suppressed_ids = encode_symbols(inference_config.suppressed_symbols, target_vocabulary)
    if resolve_language_codes(inference_config, (source, target))[1] in inference_config.new_script_languages:
        suppressed_ids.append(UNK)
    return SpecialTokenIds(
        encode_symbols(inference_config.source_prefix, vocabularies.source),
        encode_symbols(inference_config.source_suffix, vocabularies.source),
        encode_symbols([inference_config.decoder_start, *inference_config.forced_prefix], target_vocabulary),
        suppressed_ids,
        encode_symbols(inference_config.masked_symbols, target_vocabulary),
    )
