"""Each exporter either reproduces the eager network's log-probabilities in the target library, or raises an error."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from modifications import CODE_MODIFICATIONS, CONFIG_VARIANTS, MODULE_MODIFICATIONS
from support import build_random_batch, randomize_parameters

from fairseq_plugin import InputError
from fairseq_plugin.backends.support import INFERENCE_CONFIG_FIELDS
from fairseq_plugin.checkpoint.files import read_checkpoint
from fairseq_plugin.checkpoint.metadata import METADATA_KEY
from fairseq_plugin.checkpoint.networks import load_network
from fairseq_plugin.convert import ctranslate2 as ctranslate2_export
from fairseq_plugin.convert import validation
from fairseq_plugin.convert.huggingface import model_export
from fairseq_plugin.models.bert import NotesBertConfig
from fairseq_plugin.models.config import get_architecture_defaults
from fairseq_plugin.models.transformer import NotesTransformerConfig
from fairseq_plugin.nn.sequence_module import DEFAULT_HEAD
from fairseq_plugin.nn.transformer.bert import Bert
from fairseq_plugin.nn.transformer.layers import ACTIVATIONS
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.text.vocabulary import Vocabularies

RELEASED_CHECKPOINTS = Path(__file__).parents[1] / "checkpoint/format_1"
BASE_SIZES = {"layers": 2, "embed_dim": 32, "ffn_embed_dim": 48, "attention_heads": 4}
# One sequence each, longer than the --relative-max-distance of CONFIG_VARIANTS.
SOURCE_TOKENS = build_random_batch([30], seed=0)
TARGET_TOKENS = build_random_batch([26], seed=1)
PAIR_TOKENS = torch.cat([SOURCE_TOKENS, TARGET_TOKENS], dim=1)

CONFIG_CASES = [
    {},
    *({field: value} for field, value in CONFIG_VARIANTS.items()),
    *({"activation_fn": name} for name in ACTIVATIONS),
    # Fields that take effect only together, or that an exporter converts together.
    {"relative_positions": 8, "relative_max_distance": 20},
    {"relative_positions": 8, "segments": 2},
    {"rms_norm": True, "layernorm_embedding": True, "normalize_before": True},
    {"layernorm_embedding": True, "segments": 2, "layer_norm_eps": 0.1},
    {"layernorm_embedding": True, "no_scale_embedding": True, "learned_pos": True},
    {"layernorm_embedding": True, "pooler_activation_fn": "relu", "layer_norm_eps": 1e-12},
    {"marian_positions": True, "fairseq_positions": True},
]
TRANSLATOR_FLAG_CASES = [
    *({f"{side}_{field}": CONFIG_VARIANTS[field]} for side in ("encoder", "decoder") for field in BASE_SIZES),
    *({f"{side}_{field}": True} for side in ("encoder", "decoder") for field in ("normalize_before", "learned_pos")),
    {"share_decoder_input_output_embed": True},
    {"share_all_embeddings": True, "share_decoder_input_output_embed": True},
    {"share_input_embeddings": True},
]


@functools.cache
def read_template_metadata(filename):
    return read_checkpoint(RELEASED_CHECKPOINTS / filename).metadata


def build_options(config_class, overrides):
    """Sets each config field in `overrides` through its flags: on both stacks, if it has a flag for each."""
    options = get_architecture_defaults(config_class)
    for field, value in (BASE_SIZES | overrides).items():
        if field == "max_positions":
            flags = ["max_source_positions", "max_target_positions"]
        else:
            flags = [f"encoder_{field}", f"decoder_{field}"]
        options.update(dict.fromkeys([flag for flag in flags if flag in options] or [field], value))
    return options


def save_checkpoint(path, metadata, network):
    torch.save({"model": {METADATA_KEY: metadata.to_state(), **randomize_parameters(network).state_dict()}}, path)


def save_translator(path, overrides):
    metadata = replace(
        read_template_metadata("translator.pt"), options=build_options(NotesTransformerConfig, overrides)
    )
    vocab_size = len(Vocabularies.from_state(metadata.vocabularies).source)
    save_checkpoint(path, metadata, Transformer(metadata.options, vocab_size, vocab_size))


def save_bert(template_filename, path, overrides):
    metadata = replace(read_template_metadata(template_filename), options=build_options(NotesBertConfig, overrides))
    vocabularies = Vocabularies.from_state(metadata.vocabularies)
    network = Bert(metadata.options, len(vocabularies.source), with_lm_head=not vocabularies.labels)
    if vocabularies.labels:
        network.add_classification_head(DEFAULT_HEAD, len(vocabularies.labels))
    save_checkpoint(path, metadata, network)


def compute_decoder_log_probs(network):
    """[target length, vocab size], with teacher forcing. TARGET_TOKENS ends with </s>, which also starts decoding."""
    hidden_states, _ = network.decoder.decode(TARGET_TOKENS.roll(1), network.encoder.encode(SOURCE_TOKENS))
    return network.decoder.output(hidden_states[: TARGET_TOKENS.numel()]).log_softmax(1)


def compare_with_ctranslate2(checkpoint, export_directory):
    import ctranslate2

    symbols = checkpoint.metadata.vocabularies["source"]["symbols"].split("\n")
    source, target = ([symbols[token_id] for token_id in tokens[0, :-1]] for tokens in (SOURCE_TOKENS, TARGET_TOKENS))
    (result,) = ctranslate2.Translator(str(export_directory), intra_threads=1).score_batch([source], [target])
    expected = compute_decoder_log_probs(load_network(checkpoint)).gather(1, TARGET_TOKENS.T).flatten()
    torch.testing.assert_close(torch.tensor(result.log_probs), expected, atol=1e-4, rtol=0)


def load_transformers_model(auto_class, export_directory):
    model, loading_info = auto_class.from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    return model


def compare_with_marian(checkpoint, export_directory):
    model = load_transformers_model(transformers.AutoModelForSeq2SeqLM, export_directory)
    actual = model(SOURCE_TOKENS, labels=TARGET_TOKENS).logits[0].log_softmax(1)
    torch.testing.assert_close(actual, compute_decoder_log_probs(load_network(checkpoint)), atol=1e-4, rtol=0)


def compare_with_bert(checkpoint, export_directory):
    network = load_network(checkpoint)
    if network.lm_head:
        model = load_transformers_model(transformers.AutoModelForMaskedLM, export_directory)
        expected = network.compute_masked_lm_logits(PAIR_TOKENS, torch.ones_like(PAIR_TOKENS, dtype=torch.bool))
    else:
        model = load_transformers_model(transformers.AutoModelForSequenceClassification, export_directory)
        expected = network.compute_class_logits(PAIR_TOKENS)
    inputs = {"input_ids": PAIR_TOKENS}
    if model.config.model_type != "distilbert":
        inputs["token_type_ids"] = torch.cat([torch.zeros_like(SOURCE_TOKENS), torch.ones_like(TARGET_TOKENS)], dim=1)
    actual = model(**inputs).logits.view_as(expected)
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


class Exporter(NamedTuple):
    save_model: Callable
    export_model: Callable
    compare_outputs: Callable
    supported_fields: Collection[str]


EXPORTERS = {
    "ctranslate2": Exporter(
        save_translator,
        ctranslate2_export.export_to_ctranslate2,
        compare_with_ctranslate2,
        ctranslate2_export.SUPPORTED_CONFIG_FIELDS,
    ),
    "marian": Exporter(save_translator, model_export.export_to_huggingface, compare_with_marian, ()),
    **{
        f"bert-{head}": Exporter(
            functools.partial(save_bert, f"{head}.pt"),
            model_export.export_to_huggingface,
            compare_with_bert,
            model_export.SUPPORTED_CONFIG_FIELDS,
        )
        for head in ("masked", "classifier")
    },
}


def get_exporter(name):
    if name == "ctranslate2":
        pytest.importorskip("ctranslate2")
    return EXPORTERS[name]


def export_random_model(exporter, directory, overrides):
    """Returns the checkpoint's path and the export's directory."""
    checkpoint_path = directory / "model.pt"
    export_directory = directory / "export"
    export_directory.mkdir()
    exporter.save_model(checkpoint_path, overrides)
    exporter.export_model(str(checkpoint_path), export_directory)
    return checkpoint_path, export_directory


def assert_export_matches_or_names_flag(exporter, directory, overrides, rejectable_names):
    try:
        checkpoint_path, export_directory = export_random_model(exporter, directory, overrides)
    except InputError as error:
        reason = str(error).removeprefix(f"cannot export {directory}")
        assert any(name.replace("_", "-") in reason for name in rejectable_names), reason
    else:
        with torch.no_grad():
            exporter.compare_outputs(read_checkpoint(checkpoint_path), export_directory)


def format_case_id(overrides):
    return ",".join(f"{name}={value}" for name, value in overrides.items()) or "defaults"


@pytest.mark.parametrize("overrides", CONFIG_CASES, ids=format_case_id)
@pytest.mark.parametrize("exporter_name", EXPORTERS)
def test_export_matches_eager_or_rejects_config_field(tmp_path, exporter_name, overrides):
    exporter = get_exporter(exporter_name)
    rejectable_names = overrides.keys() - {*INFERENCE_CONFIG_FIELDS, *exporter.supported_fields}
    if exporter_name.startswith("bert") and overrides.keys() == {"pooler_activation_fn"}:
        rejectable_names.add("pooler_activation_fn")  # relu requires DistilBERT's other settings
    assert_export_matches_or_names_flag(exporter, tmp_path, overrides, rejectable_names)


@pytest.mark.parametrize("overrides", TRANSLATOR_FLAG_CASES, ids=format_case_id)
@pytest.mark.parametrize("exporter_name", ["ctranslate2", "marian"])
def test_export_matches_eager_or_rejects_stack_flag(tmp_path, exporter_name, overrides):
    exporter = get_exporter(exporter_name)
    supported_fields = {*INFERENCE_CONFIG_FIELDS, *exporter.supported_fields} - {"embed_dim"}  # must be equal on both
    rejectable_names = [
        flag
        for flag in overrides
        if flag.startswith(("encoder_", "decoder_")) and flag.split("_", 1)[1] not in supported_fields
    ]
    assert_export_matches_or_names_flag(exporter, tmp_path, overrides, rejectable_names)


@pytest.mark.parametrize("modify", [*MODULE_MODIFICATIONS, *CODE_MODIFICATIONS], ids=lambda modify: modify.__name__)
@pytest.mark.parametrize("exporter_name", EXPORTERS)
def test_export_rejects_modified_network(tmp_path, monkeypatch, exporter_name, modify):
    def load_modified_network(checkpoint):
        network = load_network(checkpoint)
        modify(network, monkeypatch)
        return network

    monkeypatch.setattr(validation, "load_network", load_modified_network)
    with pytest.raises(InputError, match="^cannot export "):
        export_random_model(get_exporter(exporter_name), tmp_path, {})
    assert not list((tmp_path / "export").iterdir())
