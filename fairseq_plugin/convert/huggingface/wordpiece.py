"""Building a BERT's WordPiece tokenizer from its files, as transformers does."""

import json
from pathlib import Path
from typing import Any

from fairseq_plugin.convert.huggingface.hub_files import read_json, read_optional_json
from fairseq_plugin.utils.errors import InputError, import_extra

# These classes take their normalizer settings from tokenizer_config.json, and ignore those in tokenizer.json.
BERT_TOKENIZER_CLASSES = {"BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"}
GENERIC_TOKENIZER_CLASSES = {"PreTrainedTokenizer", "TokenizersBackend"}
BERT_SPECIAL_SYMBOLS = "[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"  # in the order of RESERVED_SYMBOLS


def read_wordpiece_tokenizer(model_name: str, model_directory: Path) -> bytes:
    """Returns the tokenizer in `model_directory`, serialized as tokenizer.json. `model_name` is for error messages."""
    tokenizers = import_extra("tokenizers", "huggingface")
    tokenizer_config = read_optional_json(model_directory / "tokenizer_config.json")
    class_name = (
        tokenizer_config.get("tokenizer_class")
        or read_json(model_directory / "config.json").get("tokenizer_class")
        or "BertTokenizer"
    )
    base_class_name = class_name.removesuffix("Fast")
    supported_classes = BERT_TOKENIZER_CLASSES | GENERIC_TOKENIZER_CLASSES
    if base_class_name not in supported_classes:
        raise InputError(
            f"cannot import {model_name}: unsupported tokenizer_class {class_name!r}; "
            f"expected one of {', '.join(sorted(supported_classes))}"
        )
    if (model_directory / "tokenizer.json").is_file():
        tokenizer_json = read_json(model_directory / "tokenizer.json")
    elif (model_directory / "vocab.txt").is_file():
        tokenizer_json = json.loads(tokenizers.BertWordPieceTokenizer(str(model_directory / "vocab.txt")).to_str())
    else:
        raise InputError(f"{model_name} has neither tokenizer.json nor vocab.txt")
    if (model_type := tokenizer_json["model"].get("type", "WordPiece")) != "WordPiece":
        raise InputError(
            f"cannot import {model_name}: unsupported model type {model_type!r} in tokenizer.json; expected WordPiece"
        )
    if base_class_name in BERT_TOKENIZER_CLASSES:
        tokenizer_json["normalizer"] = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": tokenizer_config.get("tokenize_chinese_chars", True),
            "strip_accents": tokenizer_config.get("strip_accents"),
            "lowercase": tokenizer_config.get("do_lower_case", True),
        }
    tokenizer_json["added_tokens"] = _collect_added_tokens(tokenizer_json, tokenizer_config, model_directory)
    return json.dumps(tokenizer_json).encode()


def _collect_added_tokens(
    tokenizer_json: dict[str, Any], tokenizer_config: dict[str, Any], model_directory: Path
) -> list[dict[str, Any]]:
    """Merges the added tokens of all tokenizer files.

    Only BERT_SPECIAL_SYMBOLS remain special, which means that they are not matched in input text. Other tokens, such
    as the entity marker [E1], are meant to occur in it.
    """
    settings = {**read_optional_json(model_directory / "special_tokens_map.json"), **tokenizer_config}
    extra_entries = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    extra_special_tokens = {entry["content"] if isinstance(entry, dict) else entry for entry in extra_entries}
    vocabulary = tokenizer_json["model"]["vocab"]
    token_to_id = {
        **read_optional_json(model_directory / "added_tokens.json"),
        **{token: token_id for token, token_id in vocabulary.items() if token in extra_special_tokens},
    }
    entries_by_id = {
        token_id: {"content": token, "normalized": token not in extra_special_tokens}
        for token, token_id in token_to_id.items()
    }
    for entry in tokenizer_json["added_tokens"]:
        entries_by_id[entry["id"]] = entry
    for token_id, entry in tokenizer_config.get("added_tokens_decoder", {}).items():
        entries_by_id[int(token_id)] = entry
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        {**defaults, **entry, "id": token_id, "special": entry["content"] in BERT_SPECIAL_SYMBOLS}
        for token_id, entry in sorted(entries_by_id.items())
    ]
