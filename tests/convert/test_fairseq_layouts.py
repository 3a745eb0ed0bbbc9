"""Import of the checkpoint layouts of earlier fairseq versions, compared with the model that fairseq loads."""

import os
import re
from argparse import Namespace

import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf
from support import build_random_batch, randomize_parameters, run_cli_expect_error, run_cli_ok

import fairseq_plugin

LAYER_NORM_NAMES = {
    "encoder": ["self_attn_layer_norm", "final_layer_norm"],
    "decoder": ["self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"],
}
VOCABULARY_SIZE = 50


@pytest.fixture
def upstream_model(tmp_path):
    """Returns the flags and a random model, and writes its dictionaries to `tmp_path`."""
    for language in ("fr", "en"):
        (tmp_path / f"dict.{language}.txt").write_text("".join(f"w{index} 1\n" for index in range(VOCABULARY_SIZE - 4)))
    flags = f"{tmp_path} --arch transformer -s fr -t en"
    for side in LAYER_NORM_NAMES:
        flags += f" --{side}-layers 2 --{side}-embed-dim 32 --{side}-ffn-embed-dim 48 --{side}-attention-heads 2"
    args = options.parse_args_and_arch(options.get_training_parser(), flags.split())
    return args, randomize_parameters(tasks.setup_task(args).build_model(args))


@torch.no_grad()
def assert_import_matches(directory, model):
    run_cli_ok(f"import {directory}/model.pt --output {directory}/imported.pt")
    network = fairseq_plugin.load(directory / "imported.pt", "cpu").network
    source, decoder_input = build_random_batch([7]), build_random_batch([5], seed=1)
    with torch.enable_grad():  # disables torch's fused encoder layer, which has its own copy of the weights
        expected = model(source, torch.tensor([7]), decoder_input)[0][0]
    hidden_states, _ = network.decoder.decode(decoder_input, network.encoder.encode(source))
    torch.testing.assert_close(network.decoder.output(hidden_states[:5]), expected, atol=1e-4, rtol=1e-4)


def test_import_2018_layer_norms_and_position_tables(upstream_model, tmp_path):
    args, model = upstream_model
    weights = {}
    for key, weight in model.state_dict().items():
        for side, names in LAYER_NORM_NAMES.items():
            for index, name in enumerate(names):
                key = re.sub(rf"^({side}\.layers\.\d+\.){name}", rf"\1layer_norms.{index}", key)
        if key.endswith("_float_tensor"):
            weights[key.replace("_float_tensor", "weights")] = model.encoder.embed_positions.weights
        else:
            weights[key] = weight.clone()
    torch.save({"args": args, "model": weights}, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    randomize_parameters(model, seed=1).load_state_dict(weights, model_cfg=args)  # fairseq upgrades the keys
    assert_import_matches(tmp_path, model)


@pytest.mark.parametrize("is_zip_file", [False, True])
@pytest.mark.parametrize("has_namespace", [False, True])
def test_import_2020_pickled_dict_config(upstream_model, tmp_path, is_zip_file, has_namespace):
    args, model = upstream_model
    sections = OmegaConf.to_container(convert_namespace_to_omegaconf(args), resolve=True, enum_to_str=True)
    flags = {name: value for name, value in vars(args).items() if name.startswith(("encoder_", "decoder_"))}
    config = OmegaConf.create({**sections, "model": {**flags, "decoder_attention_heads": "${model.encoder_layers}"}})
    if has_namespace:  # fairseq bypasses omegaconf's validation for a model without a dataclass
        config.model = None
        vars(config._get_node("model")).update({"_content": Namespace(**flags), "_val": Namespace(**flags)})
    state = {"args": None, "cfg": config, "model": model.state_dict()}
    torch.save(state, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip_file)
    assert_import_matches(tmp_path, model)
    assert not any("omegaconf" in str(entry) for entry in torch.serialization.get_safe_globals())


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_call_inside_dict_config_is_not_executed(tmp_path):
    config = OmegaConf.create({"seed": 1})
    config._get_node("seed")._val = MkdirOnUnpickle(tmp_path / "executed")
    torch.save({"cfg": config, "model": {}}, tmp_path / "model.pt")
    message = run_cli_expect_error(f"import {tmp_path}/model.pt --output {tmp_path}/imported.pt")
    assert "objects other than tensors" in message
    assert not (tmp_path / "executed").exists()
