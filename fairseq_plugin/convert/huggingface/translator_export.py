"""Export of a translator to transformers: an imported one as its original model type, and any other as Marian."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_plugin.checkpoint.files import Checkpoint
from fairseq_plugin.checkpoint.key_mapping import BART_KEY_MAPPING, KeyMapping, export_state_dict
from fairseq_plugin.convert.huggingface.added_tokens import add_tokens
from fairseq_plugin.convert.huggingface.generation_config import (
    CONVERTED_SETTINGS,
    IGNORED_SETTINGS,
    TOKEN_SETTINGS,
    read_generation_config,
)
from fairseq_plugin.convert.huggingface.hub_files import write_json, write_safetensors
from fairseq_plugin.convert.huggingface.translator_families import (
    BART_CONFIG_KEYS,
    STACK_NAMES,
    TRANSLATOR_FAMILIES,
    compute_weight_scales,
    get_huggingface_activation,
    get_key_mapping,
)
from fairseq_plugin.convert.huggingface.translator_import import BART_POSITION_OFFSET, EMBEDDING_KEYS, OUTPUT_BIAS_KEY
from fairseq_plugin.convert.sentencepiece_normalizer import serialize_with_normalizer
from fairseq_plugin.convert.validation import load_exportable_network, require_equal_embed_dims
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.nn.transformer.positions import build_fairseq_table, get_marian_dimension_order
from fairseq_plugin.search.generation_options import DEFAULT_MAX_NEW_TOKENS
from fairseq_plugin.text.languages import is_text_to_text
from fairseq_plugin.text.tokenizers import SentencePieceTokenizer
from fairseq_plugin.text.vocabulary import Vocabularies, Vocabulary
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, PAD

MARIAN_FORMAT_NAME = "transformers' Marian"
# The fields that importing a pretrained model may set. Fine-tuning cannot change them, so its config.json stays valid.
IMPORTED_CONFIG_FIELDS = (
    "normalize_before learned_pos layernorm_embedding layer_norm_eps fairseq_positions relative_positions "
    "relative_max_distance rms_norm no_bias gated_feed_forward attention_head_dim"
).split()
# The keys of the weights whose last dimension is embed_dim, and of those whose first dimension is.
EMBED_DIM_LAST_PATTERN = re.compile(r"(embed_tokens|output|qkv|query|key_value|expand)\.weight$")
EMBED_DIM_FIRST_PATTERN = re.compile(r"(\.out|contract|_norm)\.(weight|bias)$")


def export_translator(checkpoint: Checkpoint, output_directory: Path) -> None:
    """Writes the weights, config and tokenizer of a Transformer translator to `output_directory`."""
    if checkpoint.metadata.import_source:
        _export_imported_model(checkpoint, checkpoint.metadata.import_source, output_directory)
    else:
        _export_as_marian(checkpoint, output_directory)


def _write_weights(
    output_directory: Path, external_state: dict[str, Tensor], key_mapping: KeyMapping, options: Mapping[str, Any]
) -> None:
    """Writes each tied embedding matrix once, and the output bias in transformers' shape [1, vocab_size]."""
    source_key, target_key, output_key = (key_mapping.map_key(key)[0] for key in EMBEDDING_KEYS)
    if options["share_decoder_input_output_embed"]:
        del external_state[output_key]
    if options["share_all_embeddings"] or options.get("share_input_embeddings"):
        external_state[source_key.replace("encoder.embed_tokens", "shared")] = external_state.pop(source_key)
        del external_state[target_key]
    if "final_logits_bias" in external_state:
        external_state["final_logits_bias"] = external_state["final_logits_bias"][None]
    write_safetensors(output_directory, external_state)


def _write_fsmt_weights(output_directory: Path, external_state: dict[str, Tensor], config: Mapping[str, Any]) -> None:
    """FSMT stores its sinusoidal position tables, and ties either all three embedding matrices or none."""
    position_table = build_fairseq_table(config.get("max_position_embeddings", 1024), config["d_model"])
    for side in STACK_NAMES:
        padded_table = F.pad(position_table, (0, 0, BART_POSITION_OFFSET, 0))
        external_state.setdefault(f"model.{side}.embed_positions.weight", padded_table)
    if config["tie_word_embeddings"]:
        del (
            external_state["model.encoder.embed_tokens.weight"],
            external_state["model.decoder.output_projection.weight"],
        )
    write_safetensors(output_directory, external_state)


def _export_imported_model(checkpoint: Checkpoint, import_source: Mapping[str, Any], output_directory: Path) -> None:
    metadata = checkpoint.metadata
    options = metadata.options
    load_exportable_network(checkpoint, Transformer, "transformers", IMPORTED_CONFIG_FIELDS)
    for filename, content in import_source["files"].items():
        (output_directory / Path(filename).name).write_bytes(content)
    config = json.loads(import_source["files"]["config.json"])
    class_name = TRANSLATOR_FAMILIES[config["model_type"]].class_name
    config.update(architectures=[class_name], dtype="float32", torch_dtype="float32")
    if metadata.is_t5:
        config.update(num_layers=options["encoder_layers"], num_decoder_layers=options["decoder_layers"])
    else:
        config.update(encoder_layers=options["encoder_layers"], decoder_layers=options["decoder_layers"])
    if is_text_to_text(metadata.vocabularies["languages"]):
        _replace_generation_config(checkpoint, output_directory, config)

    source_ids, target_ids = (external_ids.tolist() for external_ids in import_source["rows"])
    weights = dict(checkpoint.weights)
    for key, weight in checkpoint.weights.items():
        if key in (*EMBEDDING_KEYS, OUTPUT_BIAS_KEY):
            weights[key] = _restore_row_order(weight, source_ids if key.startswith("encoder.") else target_ids)
        elif "embed_positions" in key:
            weights[key] = F.pad(weight, (0, 0, BART_POSITION_OFFSET, 0))
    if row_order := add_tokens(checkpoint, output_directory, config):
        weights.update({key: weights[key][row_order] for key in weights.keys() & {*EMBEDDING_KEYS, OUTPUT_BIAS_KEY}})

    key_mapping = get_key_mapping(config["model_type"], options)
    external_state = export_state_dict({key: weight.float() for key, weight in weights.items()}, key_mapping)
    for suffix, scale in compute_weight_scales(config, options).items():
        external_state.update({key: weight / scale for key, weight in external_state.items() if key.endswith(suffix)})
    if config["model_type"] == "fsmt":
        config["tie_word_embeddings"] = bool(options["share_all_embeddings"])
        _write_fsmt_weights(output_directory, external_state, config)
    else:
        _write_weights(output_directory, external_state, key_mapping, options)
    write_json(output_directory / "config.json", config)


def _replace_generation_config(checkpoint: Checkpoint, output_directory: Path, config: dict[str, Any]) -> None:
    """Writes the settings of a text-to-text model, and removes those of its parent's task from `config`."""
    if config["model_type"] in ("m2m_100", "mbart"):
        raise InputError(
            f"cannot export {checkpoint.name} to transformers: it was fine-tuned for text to text without language "
            "tokens, which its tokenizer there always adds; use --format ctranslate2 or compiled"
        )
    token_ids = {name: config[name] for name in ("pad_token_id", "eos_token_id") if name in config}
    parent_settings = token_ids | dict(read_generation_config(output_directory, config, {}))
    settings = {name: value for name, value in parent_settings.items() if name in TOKEN_SETTINGS}
    metadata = checkpoint.metadata
    settings.update(
        num_beams=metadata.inference_config.generation_defaults["beam"],
        early_stopping=True,  # as in fairseq's search
        max_new_tokens=min(DEFAULT_MAX_NEW_TOKENS, metadata.options["max_target_positions"] - 1),
    )
    write_json(output_directory / "generation_config.json", settings)
    for name in {*CONVERTED_SETTINGS, *IGNORED_SETTINGS, "task_specific_params"} - {*TOKEN_SETTINGS, "use_cache"}:
        config.pop(name, None)


def _restore_row_order(weight: Tensor, external_ids: list[int]) -> Tensor:
    """Sorts the rows of `weight` by external id. Rows added by fine-tuning stay last."""
    plugin_ids: dict[int, int] = {}
    for plugin_id, external_id in enumerate(external_ids):
        plugin_ids.setdefault(external_id, plugin_id)  # <s> takes precedence over its copy, <pad>
    imported_rows = [plugin_ids[external_id] for external_id in range(len(plugin_ids))]
    return weight[[*imported_rows, *range(len(external_ids), len(weight))]]


def _export_as_marian(checkpoint: Checkpoint, output_directory: Path) -> None:
    metadata = checkpoint.metadata
    options = metadata.options
    vocabularies = Vocabularies.from_state(metadata.vocabularies)
    assert vocabularies.target is not None
    load_exportable_network(checkpoint, Transformer, MARIAN_FORMAT_NAME, supported_fields=())
    require_equal_embed_dims(checkpoint, MARIAN_FORMAT_NAME)
    if type(vocabularies.source.tokenizer) is not SentencePieceTokenizer:
        raise InputError(
            f"cannot export {checkpoint.name} to {MARIAN_FORMAT_NAME}: its tokenizer is "
            f"{vocabularies.source.tokenizer.kind!r}; expected a SentencePiece model trained by `prepare`"
        )

    weights = _permute_to_marian_order(checkpoint)
    weights.setdefault(OUTPUT_BIAS_KEY, torch.zeros(len(vocabularies.target)))
    external_state = export_state_dict(weights, BART_KEY_MAPPING)
    # Marian cannot share only the input embeddings, so they are written as two matrices.
    _write_weights(output_directory, external_state, BART_KEY_MAPPING, {**options, "share_input_embeddings": False})

    special_ids = {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS, "forced_eos_token_id": EOS}
    max_positions = max(options["max_source_positions"], options["max_target_positions"])
    config = {
        **{key: options[option] for option, key in BART_CONFIG_KEYS.items()},
        **special_ids,
        "model_type": "marian",
        "architectures": [TRANSLATOR_FAMILIES["marian"].class_name],
        "activation_function": get_huggingface_activation(options["activation_fn"]),
        "scale_embedding": not options["no_scale_embedding"],
        "max_position_embeddings": max_positions,
        "vocab_size": len(vocabularies.source),
        "decoder_vocab_size": len(vocabularies.target),
        "share_encoder_decoder_embeddings": bool(options["share_all_embeddings"]),
        "tie_word_embeddings": bool(options["share_decoder_input_output_embed"]),
    }
    write_json(output_directory / "config.json", config)
    generation_config = {
        **special_ids,
        "num_beams": metadata.inference_config.generation_defaults["beam"],
        "max_length": options["max_target_positions"],
        "bad_words_ids": [[PAD]],
    }
    write_json(output_directory / "generation_config.json", generation_config)
    _write_marian_tokenizer(
        output_directory, vocabularies.source, vocabularies.target, vocabularies.languages, max_positions
    )


def _permute_to_marian_order(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Permutes embed_dim in all weights, which preserves the logits and gives Marian's sinusoidal position table."""
    options = checkpoint.metadata.options
    embed_dim = options["encoder_embed_dim"]
    permutation = torch.arange(embed_dim) if options.get("marian_positions") else get_marian_dimension_order(embed_dim)
    weights = {}
    for key, weight in checkpoint.weights.items():
        weight = weight.float()
        if EMBED_DIM_LAST_PATTERN.search(key):
            weight = weight[..., permutation]
        elif EMBED_DIM_FIRST_PATTERN.search(key):
            weight = weight[permutation]
        weights[key] = weight
    return weights


def _write_marian_tokenizer(
    output_directory: Path, source: Vocabulary, target: Vocabulary, languages: list[str], max_positions: int
) -> None:
    def write_vocabulary(filename: str, vocabulary: Vocabulary) -> None:
        write_json(output_directory / filename, {symbol: index for index, symbol in enumerate(vocabulary.symbols)})

    has_separate_vocabularies = source.symbols != target.symbols
    tokenizer_config = {
        "tokenizer_class": "MarianTokenizer",
        "separate_vocabs": has_separate_vocabularies,
        "model_max_length": max_positions,
        **dict(zip(("source_lang", "target_lang"), languages, strict=False)),
    }
    write_json(output_directory / "tokenizer_config.json", tokenizer_config)
    write_vocabulary("vocab.json", source)
    if has_separate_vocabularies:
        write_vocabulary("target_vocab.json", target)
    (output_directory / "source.spm").write_bytes(serialize_with_normalizer(source.tokenizer))
    (output_directory / "target.spm").write_bytes(serialize_with_normalizer(target.tokenizer))
