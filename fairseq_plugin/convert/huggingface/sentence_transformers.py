"""Reading and writing the pooling configuration of a sentence-transformers model."""

from pathlib import Path
from typing import Any, cast

from fairseq_plugin.checkpoint.inference_config import PoolingConfig
from fairseq_plugin.convert.huggingface.hub_files import read_json, read_optional_json, write_json
from fairseq_plugin.utils.errors import InputError

CONFIG_FILES = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"
SUPPORTED_MODULES = "Transformer", "Pooling", "Normalize"
# The values that each setting may have, besides null, in the model's own config and in those of its modules.
SUPPORTED_SETTINGS: dict[str, list[object]] = {
    "model_type": ["SentenceTransformer", "CrossEncoder"],
    "default_prompt_name": [],
    # `classify` prints a reranker's logit, as transformers does. The sigmoid does not change the ranking.
    "activation_fn": ["torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"],
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "processing_kwargs": [],
    "query_expansion": [],
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["token_embeddings", "sentence_embedding", "scores"],
}
POOLING_MODE_KEYS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
}


def read_pooling(model_name: str, model_directory: Path) -> tuple[PoolingConfig, bool]:
    """Returns the pooling config in `model_directory`, and whether text is lowercased before tokenization."""
    if not (model_directory / "modules.json").is_file():
        return PoolingConfig(), False
    modules = cast(list[dict[str, str]], read_json(model_directory / "modules.json"))
    module_paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if unsupported_modules := module_paths.keys() - set(SUPPORTED_MODULES):
        raise InputError(
            f"cannot import {model_name}: unsupported module {min(unsupported_modules)!r} in modules.json; "
            f"expected one of {', '.join(SUPPORTED_MODULES)}"
        )
    library_config = _read_settings(model_name, model_directory / "config_sentence_transformers.json")
    transformer_config = _read_settings(model_name, model_directory / "sentence_bert_config.json")
    if "Normalize" in module_paths:
        _read_settings(model_name, model_directory / module_paths["Normalize"] / "config.json")
    lowercase = bool(transformer_config.get("do_lower_case"))
    if library_config.get("model_type") == "CrossEncoder" and list(module_paths) == ["Transformer"]:
        return PoolingConfig(), lowercase
    mode = _read_pooling_mode(model_directory / module_paths.get("Pooling", "1_Pooling") / "config.json")
    if mode not in POOLING_MODE_KEYS:
        raise InputError(
            f"cannot import {model_name}: unsupported pooling mode {mode!r}; "
            f"expected one of {', '.join(POOLING_MODE_KEYS)}"
        )
    window_size = transformer_config.get("max_seq_length")
    if not window_size:
        window_size = read_optional_json(model_directory / "tokenizer_config.json").get("model_max_length")
    truncate_dim = library_config.get("truncate_dim")
    if truncate_dim is not None and not (isinstance(truncate_dim, int) and truncate_dim > 0):
        raise InputError(f"cannot import {model_name}: truncate_dim must be a positive integer, got {truncate_dim!r}")
    return PoolingConfig(mode, "Normalize" in module_paths, int(window_size or 0), truncate_dim), lowercase


def _read_settings(model_name: str, path: Path) -> dict[str, Any]:
    """Reads an optional config file, and checks it against SUPPORTED_SETTINGS."""
    settings = read_optional_json(path)
    for name, supported_values in SUPPORTED_SETTINGS.items():
        if (value := settings.get(name)) and value not in supported_values:
            raise InputError(f"cannot import {model_name}: unsupported {name} {value!r} in {path.name}")
    return settings


def _read_pooling_mode(config_path: Path) -> str:
    """The config has either "pooling_mode", or one boolean key per mode. Several modes are joined with "and"."""
    config = read_json(config_path)
    key_to_mode = {key: mode for mode, key in POOLING_MODE_KEYS.items()}
    enabled_keys = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    modes = config.get("pooling_mode") or [key_to_mode.get(key, key) for key in enabled_keys]
    return modes if isinstance(modes, str) else " and ".join(modes)


def write_pooling(model_directory: Path, pooling: PoolingConfig, embed_dim: int, max_positions: int) -> None:
    """Writes the files with which sentence-transformers loads the encoder in `model_directory`."""
    module_paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if pooling.l2_normalize:
        module_paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(module_paths.items())
    ]
    write_json(model_directory / "modules.json", modules)
    max_seq_length = min(pooling.window_size or max_positions, max_positions)
    write_json(model_directory / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
    if pooling.truncate_dim:
        library_config = {"model_type": "SentenceTransformer", "truncate_dim": pooling.truncate_dim}
        write_json(model_directory / "config_sentence_transformers.json", library_config)
    pooling_directory = model_directory / module_paths["Pooling"]
    pooling_directory.mkdir()
    mode_flags = {key: mode == pooling.mode for mode, key in POOLING_MODE_KEYS.items()}
    write_json(pooling_directory / "config.json", {"word_embedding_dimension": embed_dim, **mode_flags})
