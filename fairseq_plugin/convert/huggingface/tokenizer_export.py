"""Conversion of the plugin's tokenizers to the `tokenizers` library."""

from typing import TYPE_CHECKING

from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.convert.huggingface import roberta_tokenizers
from fairseq_plugin.convert.huggingface.encoder_vocabulary import (
    compute_external_token_ids,
    get_external_special_symbols,
)
from fairseq_plugin.text.normalization import CONFUSABLE_REPLACEMENTS, INVISIBLE_CHARACTERS
from fairseq_plugin.text.tokenizers import (
    HuggingFaceTokenizer,
    ImportedJsonTokenizer,
    ImportedSentencePieceTokenizer,
    MosesBpeTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from fairseq_plugin.text.vocabulary import RESERVED_SYMBOLS, Vocabulary
from fairseq_plugin.utils.errors import InputError, import_extra
from fairseq_plugin.utils.symbols import BOS, EOS, SPECIAL_SYMBOLS, UNK

if TYPE_CHECKING:
    from tokenizers import Tokenizer as ExternalTokenizer
    from tokenizers.normalizers import Normalizer

SPECIAL_TOKEN_KEYS = "cls_token", "pad_token", "sep_token", "unk_token", "mask_token"  # in RESERVED_SYMBOLS order


def build_encoder_tokenizer(
    vocabulary: Vocabulary, inference_config: InferenceConfig
) -> tuple[ExternalTokenizer, dict[str, str], list[int]]:
    """Converts an encoder's tokenizer, including the template that adds its special tokens.

    Returns the tokenizer, its special tokens by tokenizer_config.json key, and the plugin id of each of its ids.
    """
    tokenizers = import_extra("tokenizers", "huggingface")
    plugin_tokenizer = vocabulary.tokenizer
    special_symbols: tuple[str, ...] = RESERVED_SYMBOLS
    plugin_ids = list(range(len(vocabulary)))
    if isinstance(plugin_tokenizer, HuggingFaceTokenizer):  # an imported model is exported with its original ids
        special_symbols = get_external_special_symbols(plugin_tokenizer)
        external_ids = compute_external_token_ids(plugin_tokenizer, len(vocabulary))
        plugin_ids.sort(key=external_ids.__getitem__)
        tokenizer = tokenizers.Tokenizer.from_str(plugin_tokenizer.backend.to_str())
        if not isinstance(plugin_tokenizer, ImportedJsonTokenizer):
            normalizers = [*_build_normalizers(), *filter(None, [tokenizer.normalizer])]
            tokenizer.normalizer = tokenizers.normalizers.Sequence(normalizers)
    elif isinstance(plugin_tokenizer, ImportedSentencePieceTokenizer):
        tokenizer = roberta_tokenizers.build_unigram_tokenizer(plugin_tokenizer.model or b"", vocabulary.symbols)
    else:
        tokenizer = convert_plugin_tokenizer(vocabulary)

    bos, eos = special_symbols[BOS], special_symbols[EOS]
    if len(inference_config.pair_separator) > 1:
        pair_template = f"{bos} $A {eos} {eos} $B {eos}"
    else:
        pair_template = f"{bos} $A {eos} $B:1 {eos}:1"
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A {eos}", pair_template, [(symbol, tokenizer.token_to_id(symbol)) for symbol in (bos, eos)]
    )
    return tokenizer, dict(zip(SPECIAL_TOKEN_KEYS, special_symbols, strict=True)), plugin_ids


def convert_plugin_tokenizer(vocabulary: Vocabulary) -> ExternalTokenizer:
    """Converts the SentencePiece BPE or word-level tokenizer of `vocabulary`, with the same token ids."""
    tokenizers = import_extra("tokenizers", "huggingface")
    plugin_tokenizer = vocabulary.tokenizer
    if isinstance(plugin_tokenizer, MosesBpeTokenizer):
        raise InputError("cannot export the model's Moses tokenizer: the tokenizers library does not support it")
    token_to_id = {symbol: token_id for token_id, symbol in enumerate(vocabulary.symbols)}
    if isinstance(plugin_tokenizer, SentencePieceTokenizer):
        # SentencePiece lists its pieces in merge order.
        splits = ((piece[:index], piece[index:]) for piece in vocabulary.ids for index in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in vocabulary.ids and right in vocabulary.ids]
        model = tokenizers.models.BPE(token_to_id, merges, unk_token=SPECIAL_SYMBOLS[UNK], byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        decoders = tokenizers.decoders
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_to_id, SPECIAL_SYMBOLS[UNK]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if plugin_tokenizer.kind != Tokenizer.kind:
        tokenizer.normalizer = tokenizers.normalizers.Sequence(_build_normalizers())
    roberta_tokenizers.register_special_tokens(tokenizer)
    return tokenizer


def _build_normalizers() -> list[Normalizer]:
    """The equivalent of text/normalization.py."""
    tokenizers = import_extra("tokenizers", "huggingface")
    normalizers = tokenizers.normalizers
    return [
        normalizers.Replace(tokenizers.Regex(f"[{INVISIBLE_CHARACTERS}]"), ""),
        normalizers.NFC(),
        *(normalizers.Replace(character, replacement) for character, replacement in CONFUSABLE_REPLACEMENTS.items()),
        normalizers.Replace(tokenizers.Regex(r"[\s\x1c-\x1f]+"), " "),
        normalizers.Strip(left=False, right=True),
    ]
