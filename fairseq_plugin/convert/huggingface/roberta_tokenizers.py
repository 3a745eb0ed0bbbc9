"""Building the tokenizers of RoBERTa and XLM-R for the `tokenizers` library from their legacy files."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fairseq_plugin.text.vocabulary import RESERVED_SYMBOLS
from fairseq_plugin.utils.errors import InputError, import_extra
from fairseq_plugin.utils.symbols import MASK_SYMBOL, SPECIAL_SYMBOLS, UNK

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def parse_merges(text: str) -> list[tuple[str, ...]]:
    """Parses the contents of a merges.txt into pairs of symbols."""
    return [tuple(line.split(" ")) for line in text.splitlines() if line and not line.startswith("#version")]


def build_byte_level_tokenizer(
    token_to_id: Mapping[str, int], merges: Sequence[tuple[str, ...]], add_prefix_space: bool = False
) -> Tokenizer:
    """Builds GPT-2's byte-level BPE tokenizer, in which a word includes its leading space."""
    tokenizers = import_extra("tokenizers", "huggingface")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(token_to_id), list(merges)))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    register_special_tokens(tokenizer)
    return tokenizer


def build_gpt2_vocabulary(merges: Sequence[tuple[str, ...]]) -> list[str]:
    """Returns GPT-2's tokens in id order. The dictionary of fairseq's RoBERTa lists these ids as its symbols."""
    alphabet = import_extra("tokenizers", "huggingface").pre_tokenizers.ByteLevel.alphabet()
    return [*sorted(alphabet), *map("".join, merges), "<|endoftext|>"]


def build_unigram_tokenizer(model_proto: bytes, symbols: Sequence[str] = ()) -> Tokenizer:
    """Converts a serialized unigram SentencePiece model. `symbols` is in id order, and defaults to XLM-R's order."""
    from sentencepiece import sentencepiece_model_pb2

    tokenizers = import_extra("tokenizers", "huggingface")
    model = sentencepiece_model_pb2.ModelProto.FromString(model_proto)  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        model_type = model.trainer_spec.ModelType.Name(model.trainer_spec.model_type)
        raise InputError(f"the SentencePiece model has model_type {model_type}; an XLM-R tokenizer requires UNIGRAM")
    scores = {piece.piece: piece.score for piece in model.pieces}
    symbols = symbols or [*SPECIAL_SYMBOLS, *(piece for piece in scores if piece not in SPECIAL_SYMBOLS), MASK_SYMBOL]
    min_score = min(scores.values())
    scored_symbols = [(symbol, scores.get(symbol, min_score)) for symbol in symbols]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored_symbols, UNK))
    if charsmap := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = tokenizers.normalizers.Precompiled(charsmap)
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    set_sentencepiece_pre_tokenizer(tokenizer)
    register_special_tokens(tokenizer)
    return tokenizer


def set_sentencepiece_pre_tokenizer(tokenizer: Tokenizer) -> None:
    """Makes `tokenizer` split on whitespace first, as transformers does regardless of tokenizer.json."""
    pre_tokenizers = import_extra("tokenizers", "huggingface").pre_tokenizers
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def register_special_tokens(tokenizer: Tokenizer) -> None:
    """Marks the RESERVED_SYMBOLS that are in the vocabulary of `tokenizer` as special tokens."""
    tokenizers = import_extra("tokenizers", "huggingface")
    symbols = (symbol for symbol in RESERVED_SYMBOLS if tokenizer.token_to_id(symbol) is not None)
    tokenizer.add_special_tokens([tokenizers.AddedToken(symbol, lstrip=symbol == MASK_SYMBOL) for symbol in symbols])
