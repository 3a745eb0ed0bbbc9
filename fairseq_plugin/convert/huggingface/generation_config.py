"""The generation settings of transformers. Each is converted, has no effect on the result, or is refused by name."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fairseq_plugin.checkpoint.inference_config import DEFAULT_MAX_LENGTH_OPTIONS
from fairseq_plugin.convert.huggingface.hub_files import read_json
from fairseq_plugin.convert.huggingface.translator_families import HuggingFaceConfig
from fairseq_plugin.utils.errors import InputError

type GenerationConfig = Mapping[str, Any]

CONVERTED_SETTINGS = (
    "num_beams length_penalty no_repeat_ngram_size min_length min_new_tokens max_length max_new_tokens "
    "decoder_start_token_id forced_bos_token_id eos_token_id bad_words_ids suppress_tokens renormalize_logits"
).split()
IGNORED_SETTINGS = (
    # The search always ends a hypothesis with </s>, and stops by fairseq's criterion.
    "forced_eos_token_id early_stopping max_time "
    # These apply only with another setting, such as do_sample.
    "temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff diversity_penalty "
    # Speed, memory and speculative decoding.
    "use_cache cache_implementation cache_config max_cache_len low_memory prefill_chunk_size compile_config "
    "disable_compile continuous_batching_config use_mtp is_assistant num_assistant_tokens speculation_type "
    "num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind "
    "assistant_ensemble_weight target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size "
    # The format of the result, and metadata.
    "num_return_sequences output_attentions output_hidden_states output_scores output_logits return_dict_in_generate "
    "remove_invalid_values pad_token_id bos_token_id transformers_version _from_model_config _commit_hash"
).split()
# Any other setting must be disabled: by its value here, or else by 0, false or an empty list.
DISABLED_VALUES = {"repetition_penalty": 1, "encoder_repetition_penalty": 1, "num_beam_groups": 1, "guidance_scale": 1}
# Needed only to tell generation settings from architecture keys in config.json.
UNSUPPORTED_SETTINGS = [
    *DISABLED_VALUES,
    *"do_sample encoder_no_repeat_ngram_size begin_suppress_tokens sequence_bias exponential_decay_length_penalty "
    "stop_strings token_healing watermarking_config penalty_alpha dola_layers constraints force_words_ids".split(),
]
# The field of GenerationOptions for each setting that `generate` takes unchanged.
PROMPT_OPTION_NAMES = {
    "num_beams": "beam",
    "length_penalty": "lenpen",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "do_sample": "sample",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
}
# A language model may sample, but not with these filters, whose disabled values are given. It has no decoder prefix.
UNSUPPORTED_SAMPLING_SETTINGS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1}
ENCODER_DECODER_SETTINGS = "min_length", "forced_bos_token_id"
# These describe the model's tokens, and not its task.
TOKEN_SETTINGS = (
    "bos_token_id pad_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id "
    "bad_words_ids suppress_tokens renormalize_logits"
).split()
DEFAULT_BEAM_SIZE = 5
DEFAULT_MAX_LENGTH = 200


def read_generation_config(
    model_directory: Path, config: HuggingFaceConfig, task_config: Mapping[str, Any], is_language_model: bool = False
) -> GenerationConfig:
    """Returns the settings that are not null. Raises InputError for one that the search does not implement.

    As in transformers, generation_config.json replaces the settings in config.json. `task_config`, an entry of
    task_specific_params, provides defaults.
    """
    path = model_directory / "generation_config.json"
    if path.is_file():
        model_settings = read_json(path)
    else:
        names = *CONVERTED_SETTINGS, *UNSUPPORTED_SETTINGS, *PROMPT_OPTION_NAMES, *UNSUPPORTED_SAMPLING_SETTINGS
        model_settings = {name: config.get(name) for name in names}
        if config.get("force_bos_token_to_be_generated"):
            model_settings["forced_bos_token_id"] = config.get("bos_token_id", 0)
    token_ids = {name: config.get(name) for name in ("decoder_start_token_id", "forced_eos_token_id")}
    settings = {
        name: value
        for source in (token_ids, {**task_config, "prefix": None}, model_settings)
        for name, value in source.items()
        if value is not None
    }
    supported_names = {*CONVERTED_SETTINGS, *IGNORED_SETTINGS}
    if is_language_model:
        supported_names = {*supported_names, "do_sample"} - {*ENCODER_DECODER_SETTINGS}
        if settings.get("do_sample"):
            supported_names -= UNSUPPORTED_SAMPLING_SETTINGS.keys()
    _require_disabled(settings, supported_names)
    return settings


def _require_disabled(settings: GenerationConfig, supported_names: Collection[str]) -> None:
    """Raises InputError for an enabled setting that is not in `supported_names`."""
    disabled_values = DISABLED_VALUES | UNSUPPORTED_SAMPLING_SETTINGS
    for name, value in settings.items():
        is_disabled = value == disabled_values[name] if name in disabled_values else not value
        if not (is_disabled or name in supported_names):
            raise InputError(
                f"unsupported {name} {value} in the generation config; "
                "to decode without it, remove it from a local copy of the model"
            )


def get_eos_ids(config: Mapping[str, Any]) -> list[int]:
    """Returns the eos_token_id of a model's config or generation config, which may be one id or several."""
    value = config.get("eos_token_id")
    return [value] if isinstance(value, int) else list(value or ())


def require_eos_id(generation_config: GenerationConfig, eos_id: int) -> None:
    """Raises InputError unless generation stops at `eos_id`, the id of </s> in transformers, and at no other."""
    if (value := generation_config.get("eos_token_id", eos_id)) not in (eos_id, [eos_id]):
        raise InputError(
            f"unsupported eos_token_id {value} in the generation config; expected {eos_id}, the id of </s>"
        )


def _get_length(generation_config: GenerationConfig, bound: str, default: int) -> int:
    """Returns the "min" or "max" length, including the decoder start token. A number of new tokens takes precedence."""
    if f"{bound}_new_tokens" in generation_config:
        return generation_config[f"{bound}_new_tokens"] + 1
    return generation_config.get(f"{bound}_length", default)


def convert_to_generation_flags(generation_config: GenerationConfig, decoder_prefix_length: int) -> dict[str, Any]:
    """Returns the equivalent fairseq generation flags, whose lengths exclude the decoder prefix and </s>."""
    flags = {"beam": generation_config.get("num_beams", DEFAULT_BEAM_SIZE), **DEFAULT_MAX_LENGTH_OPTIONS}
    if "length_penalty" in generation_config:
        flags["lenpen"] = generation_config["length_penalty"]
    if "no_repeat_ngram_size" in generation_config:
        flags["no_repeat_ngram_size"] = generation_config["no_repeat_ngram_size"]
    min_length = _get_length(generation_config, "min", 0) - decoder_prefix_length
    if min_length > 1:  # a summarization model, whose output length is independent of its input length
        max_length = _get_length(generation_config, "max", DEFAULT_MAX_LENGTH) - decoder_prefix_length
        if "forced_eos_token_id" in generation_config:
            max_length -= 1
        flags.update(min_len=min(min_length, max_length), max_len_a=0, max_len_b=max_length)
    # The search renormalizes only for the tokens that are suppressed at every step.
    if generation_config.get("renormalize_logits") and (flags.get("no_repeat_ngram_size") or "min_len" in flags):
        raise InputError(
            "unsupported renormalize_logits together with no_repeat_ngram_size, min_length or min_new_tokens in the "
            "generation config; to decode without it, remove it from a local copy of the model"
        )
    return flags


def convert_to_prompt_options(generation_config: GenerationConfig, is_language_model: bool) -> dict[str, Any]:
    """Returns the equivalent fields of GenerationOptions, with which `generate` runs the model."""
    options = {
        option: generation_config[name] for name, option in PROMPT_OPTION_NAMES.items() if name in generation_config
    }
    if "forced_eos_token_id" in generation_config:
        options["forces_eos"] = True
    if min_length := _get_length(generation_config, "min", 0):
        options["min_new_tokens"] = min_length - 1
    if is_language_model and "max_new_tokens" not in generation_config:
        if "max_length" in generation_config:
            options["max_total_tokens"] = generation_config["max_length"]
    elif max_length := _get_length(generation_config, "max", 0):
        options["max_new_tokens"] = max_length - 1
    return options


def get_suppressed_ids(generation_config: GenerationConfig) -> list[int]:
    """Returns the ids, in transformers, of the tokens that are never generated."""
    suppressed_ids = []
    for sequence in generation_config.get("bad_words_ids", []):
        if len(sequence) != 1:
            raise InputError(
                f"unsupported bad_words_ids entry {sequence} in the generation config; expected single tokens"
            )
        if sequence[0] not in get_eos_ids(generation_config):  # transformers ignores </s> here
            suppressed_ids.append(sequence[0])
    return [*suppressed_ids, *generation_config.get("suppress_tokens", [])]
