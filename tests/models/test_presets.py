import subprocess
from pathlib import Path

import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf, open_dict
from support import BIN_DIRECTORY, TRANSLATION_FLAGS, load_checkpoint_weights, run_training

import fairseq_plugin
from fairseq_plugin import InputError

CONFIG_DIRECTORY = str(Path(fairseq_plugin.__file__).parent / "config")
# (layers, embed_dim, ffn_embed_dim, attention_heads)
PRESETS = {
    "notes_transformer": (6, 512, 2048, 8),
    "notes_transformer_big": (6, 1024, 4096, 16),
    "notes_transformer_small": (6, 256, 512, 8),
    "notes_transformer_tiny": (4, 128, 256, 4),
    "notes_bert": (12, 512, 2048, 8),
    "notes_bert_small": (12, 256, 512, 8),
    "notes_bert_base": (12, 768, 3072, 12),
}


def parse_training_config(arguments):
    return convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments.split()))


def build_meta_model(cfg, from_checkpoint=False):
    with torch.device("meta"):
        return tasks.setup_task(cfg.task).build_model(cfg.model, from_checkpoint)


def get_stack_dimensions(model):
    """Returns the set of PRESETS-style tuples of the encoder and decoder, read from their tensors."""
    stacks = [model.encoder, *([model.decoder] if hasattr(model, "decoder") else [])]
    return {
        (len(stack.layers), *stack.layers[-1].feed_forward.contract.weight.shape, stack.layers[-1].self_attn.num_heads)
        for stack in stacks
    }


@pytest.mark.parametrize("arch", PRESETS)
def test_preset_builds_same_architecture_from_flags_hydra_and_saved_config(arch, translation_data, text_data):
    config_name = "masked_lm" if "bert" in arch else "translation"
    data_directory = text_data if "bert" in arch else translation_data
    arguments = f"{data_directory} --task notes_{config_name} --arch {arch}"
    flag_config = parse_training_config(arguments)
    # fairseq-hydra-train passes only the model fields that its YAML file sets.
    hydra_config = parse_training_config(arguments)
    with open_dict(hydra_config):
        hydra_config.model = {**OmegaConf.load(f"{CONFIG_DIRECTORY}/{config_name}.yaml").model, "_name": arch}
    add_defaults(hydra_config)
    models = [build_meta_model(flag_config), build_meta_model(hydra_config)]
    saved_config = OmegaConf.create(OmegaConf.to_container(hydra_config, resolve=True, enum_to_str=True))
    models.append(build_meta_model(saved_config, from_checkpoint=True))
    assert [get_stack_dimensions(model) for model in models] == [{PRESETS[arch]}] * 3
    assert models[0].options == models[1].options == models[2].options


def test_from_pretrained_registers_the_tasks(translator):
    program = (
        "from fairseq_plugin.models.transformer import NotesTransformerModel as Model; "
        f"print(Model.from_pretrained('{translator.parent}', '{translator.name}').translate('Il aime le chat.'))"
    )
    result = subprocess.run([BIN_DIRECTORY / "python", "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "He likes the cat."


def test_hydra_train_runs_with_packaged_config(translation_data, tmp_path):
    model_overrides = "model._name=notes_transformer_tiny +model.decoder_layers=1"
    overrides = f"task.data={translation_data} {model_overrides} optimization.max_update=2"
    command = (
        f"{BIN_DIRECTORY}/fairseq-hydra-train --config-dir {CONFIG_DIRECTORY} --config-name translation {overrides}"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (checkpoint,) = tmp_path.glob("**/checkpoint_last.pt")
    assert get_stack_dimensions(fairseq_plugin.load(checkpoint).network) == {(4, 128, 256, 4), (1, 128, 256, 4)}


@pytest.mark.parametrize(
    ("flags", "expected_matrix_count"),
    [("", 1), ("--share-decoder-input-output-embed", 2), ("--no-share-embeddings", 3)],
)
def test_embedding_sharing_flags_tie_weights(translation_data, tmp_path, flags, expected_matrix_count):
    run_training(translation_data, tmp_path, f"{TRANSLATION_FLAGS} --cpu --max-update 1 {flags}")
    weights = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")
    names = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "decoder.output.weight"
    assert len({weights[name].data_ptr() for name in names}) == expected_matrix_count


def test_indivisible_attention_heads_exit_without_traceback(translation_data, tmp_path):
    flags = f"--user-dir fairseq_plugin {TRANSLATION_FLAGS} --encoder-attention-heads 5"
    command = f"{BIN_DIRECTORY}/fairseq-train {translation_data} {flags}"
    result = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: --encoder-attention-heads 5 does not divide --encoder-embed-dim 64" in result.stderr


def test_loading_checkpoint_with_different_head_count_is_an_error(translation_data, translator, tmp_path):
    with pytest.raises(Exception) as error_info:
        run_training(
            translation_data,
            tmp_path,
            f"{TRANSLATION_FLAGS} --encoder-attention-heads 2 --finetune-from-model {translator}",
        )
    assert isinstance(error_info.value.__context__, InputError)
    assert "trained with --encoder-attention-heads 4" in str(error_info.value.__context__)
