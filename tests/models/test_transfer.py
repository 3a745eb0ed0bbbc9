import shutil

import pytest
import torch
from fairseq import checkpoint_utils
from support import SMALL_MODEL_FLAGS, load_checkpoint_weights, read_pairs, run_cli_ok, run_training

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.nn.transformer.layers import TransformerLayer

CLASSIFICATION_FLAGS = "--task notes_classification --arch notes_bert"
TRANSLATION_FLAGS = "--task notes_translation --arch notes_transformer_tiny --max-tokens 600"
NO_UPDATE_FLAGS = "--max-update 1 --lr 0"


def list_layer_weight_names(checkpoint):
    return {name for name in load_checkpoint_weights(checkpoint) if ".layers." in name}


def find_weights_equal_to_parent(save_directory, parent_checkpoint):
    child = load_checkpoint_weights(save_directory / "checkpoint_last.pt")
    parent = load_checkpoint_weights(parent_checkpoint)
    return {name for name in child.keys() & parent.keys() if torch.equal(child[name], parent[name])}


def test_frozen_weights_are_unchanged_by_weight_decay_and_resume(classification_data, masked_lm, tmp_path):
    flags = f"{CLASSIFICATION_FLAGS} --init-from {masked_lm} --freeze-layers 1 --weight-decay 0.5 --lr 0.01"
    log = run_training(classification_data, tmp_path, f"{flags} --max-update 3")
    assert "Loaded checkpoint" in run_training(classification_data, tmp_path, f"{flags} --max-update 6")
    frozen_names = {
        name for name in load_checkpoint_weights(masked_lm) if name.startswith(("encoder.embed_", "encoder.layers.0."))
    }
    assert find_weights_equal_to_parent(tmp_path, masked_lm) == frozen_names
    assert "frozen: encoder.embed_segments, encoder.embed_tokens, encoder.layers 0-0" in log
    assert "new: classification_heads" in log and "encoder.layers 0-1" in log


def test_frozen_layers_are_excluded_from_backward_pass(classification_data, masked_lm, tmp_path):
    requires_grad_by_layer = {}

    def record_requires_grad(module, inputs, output):
        if isinstance(module, TransformerLayer) and torch.is_grad_enabled():
            requires_grad_by_layer[module] = output.requires_grad

    with torch.nn.modules.module.register_module_forward_hook(record_requires_grad):
        run_training(
            classification_data,
            tmp_path,
            f"{CLASSIFICATION_FLAGS} --init-from {masked_lm} --freeze-layers 1 --max-update 1",
        )
    assert list(requires_grad_by_layer.values()) == [False, True]


def test_init_layers_loads_lowest_layers_into_deeper_model(classification_data, masked_lm, tmp_path):
    run_training(
        classification_data,
        tmp_path,
        f"{CLASSIFICATION_FLAGS} --init-from {masked_lm} --init-layers 1 --encoder-layers 3 {NO_UPDATE_FLAGS}",
    )
    loaded_layers = {
        name.split(".")[2] for name in find_weights_equal_to_parent(tmp_path, masked_lm) if ".layers." in name
    }
    assert loaded_layers == {"0"}
    assert "encoder.layers.2.self_attn.out.bias" in load_checkpoint_weights(tmp_path / "checkpoint_last.pt")


def test_init_from_bert_loads_translator_encoder_and_maps_embeddings_by_symbol(translation_data, masked_lm, tmp_path):
    parent = shutil.copy(masked_lm, tmp_path / "parent.pt")
    run_training(
        translation_data, tmp_path, f"{TRANSLATION_FLAGS} --init-from {parent} --freeze-embeddings {NO_UPDATE_FLAGS}"
    )
    parent.unlink()  # the child must load without its parent
    assert list_layer_weight_names(masked_lm) <= find_weights_equal_to_parent(tmp_path, masked_lm)
    checkpoint_utils.load_model_ensemble([str(tmp_path / "checkpoint_last.pt")])
    child, bert = (fairseq_plugin.load(path, "cpu") for path in (tmp_path / "checkpoint_last.pt", masked_lm))
    ids = [model.vocabularies.source.ids["▁student"] for model in (child, bert)]
    assert ids[0] != ids[1]
    assert torch.equal(
        child.network.encoder.embed_tokens.weight[ids[0]], bert.network.encoder.embed_tokens.weight[ids[1]]
    )
    missing_symbol = max(child.vocabularies.source.ids.keys() - bert.vocabularies.source.ids.keys(), key=len)
    (pieces,) = bert.vocabularies.source.encode([missing_symbol.lstrip("▁")])
    embedding = child.network.encoder.embed_tokens.weight[child.vocabularies.source.ids[missing_symbol]]
    assert len(pieces) > 1 and torch.equal(embedding, bert.network.encoder.embed_tokens.weight[pieces].mean(0))


def test_init_from_translator_with_different_tokenizer(corpus, translator, tmp_path):
    (tmp_path / "pairs").write_text("".join(f"{en}\t{fr}\n" for fr, en in read_pairs(corpus / "valid.tsv")))
    run_cli_ok(
        f"prepare translation -s en -t fr --train {tmp_path}/pairs --valid {tmp_path}/pairs "
        f"--tokenizer words --dest {tmp_path}/d"
    )
    run_training(tmp_path / "d", tmp_path, f"{TRANSLATION_FLAGS} --init-from {translator} {NO_UPDATE_FLAGS}")
    assert list_layer_weight_names(translator) <= find_weights_equal_to_parent(tmp_path, translator)
    child = fairseq_plugin.load(tmp_path / "checkpoint_last.pt")
    parent = fairseq_plugin.load(translator)
    child_row = child.network.decoder.output.weight[child.vocabularies.target.ids["pas"]]
    assert torch.equal(child_row, parent.network.decoder.output.weight[parent.vocabularies.target.ids["▁pas"]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--init-from {} --encoder-embed-dim 128", "--encoder-embed-dim 128 contradicts --init-from"),
        ("--init-from {} --literal-formulas", "which has no --literal-formulas"),
        ("--init-from {} --init-layers 3", "--init-layers 3 is out of range"),
        ("--init-from {} --freeze-layers 3", "--freeze-layers 3 is out of range"),
        ("--init-from {} --init-layers 1 --freeze-layers 2", "--freeze-layers 2 is out of range"),
        ("--init-layers 1", "--init-layers 1 requires --init-from"),
        ("--init-from {}.typo", "not found"),
    ],
)
def test_invalid_transfer_flags_are_errors(classification_data, masked_lm, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_training(classification_data, tmp_path, f"{CLASSIFICATION_FLAGS} {flags.format(masked_lm)} --max-update 1")


@pytest.mark.parametrize("flag", [f"{SMALL_MODEL_FLAGS} --finetune-from-model", "--init-from"])
def test_fast_decoding_after_fine_tuning_keeps_parent_vocabulary(translator, tmp_path, flag):
    (tmp_path / "pairs").write_text("Je suis ici.\tI am here.\n")
    splits = f"--train {tmp_path}/pairs --valid {tmp_path}/pairs"
    run_cli_ok(f"prepare translation -s fr -t en {splits} --vocab-from {translator} --dest {tmp_path}/d")
    run_training(tmp_path / "d", tmp_path, f"{TRANSLATION_FLAGS} {flag} {translator} {NO_UPDATE_FLAGS}")
    assert (
        fairseq_plugin.load(tmp_path / "checkpoint_last.pt").translate("Il aime le chat.", fast=True)
        == "He likes the cat."
    )


def test_init_from_language_model_loads_translator_decoder(translation_data, get_language_model, tmp_path):
    parent = get_language_model("notes_transformer_lm")
    flags = f"--task notes_translation --arch notes_transformer_tiny --init-from {parent} --lr 0 --max-update 1"
    log = run_training(translation_data, tmp_path, flags)
    parent_weights = load_checkpoint_weights(parent)
    child_weights = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")
    layer_weight_names = [name for name in parent_weights if ".layers." in name]
    assert len(layer_weight_names) == 24 and all(
        torch.equal(parent_weights[name], child_weights[name]) for name in layer_weight_names
    )
    assert "new: encoder.embed_tokens, encoder.layers 0-3" in log
