"""Tokenizers, which convert between text and pieces (subwords or words)."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError, import_extra
from fairseq_plugin.utils.symbols import BOS, EOS, MASK_SYMBOL, PAD, SPECIAL_SYMBOLS, UNK

if TYPE_CHECKING:
    import sentencepiece
    import tokenizers

MAX_TRAINING_SENTENCES = 1_000_000
# Given a list, SentencePiece starts threads, which takes as long as encoding dozens of lines.
MAX_SINGLE_THREAD_LINES = 100
# SentencePiece decodes a control symbol to an empty string, so <mask> is decoded from byte pieces.
_MASK_BYTE_PIECES = ("▁", *(f"<0x{byte:02X}>" for byte in MASK_SYMBOL.encode()))
_WHITESPACE_PATTERN = re.compile(r"\s")
_WHITESPACE_LABELS = str.maketrans(" \n\t", "␣↵⇥")


def _escape_whitespace(text: str) -> str:
    return _WHITESPACE_PATTERN.sub(lambda match: f"<U+{ord(match[0]):04X}>", text)


def _is_chinese_character(character: str) -> bool:
    return "\u3400" <= character <= "\u9fff"


def _encode_pieces(lines: list[str], processor: sentencepiece.SentencePieceProcessor) -> list[list[str]]:
    if len(lines) > MAX_SINGLE_THREAD_LINES:
        return processor.encode(lines, out_type=str)
    return [processor.encode(line, out_type=str) for line in lines]


class Tokenizer:
    """The base class. Splits pre-tokenized text, as for fairseq-preprocess, at whitespace, without normalization.

    `model` is the serialized tokenizer, for the subclasses that have one.
    """

    kind = "none"  # stored in checkpoints and manifests
    file_name: str | None = None  # of `model`, in a data directory
    splits_words = False  # whether the pieces are subwords
    mask_token = MASK_SYMBOL  # the pretrained model's mask token, which is also accepted in input

    def __init__(self, model: bytes | None = None) -> None:
        self.model = model

    def __reduce__(self) -> tuple[type, tuple[bytes | None]]:
        return type(self), (self.model,)

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return [line.split() for line in lines]

    def detokenize(self, pieces: Sequence[str]) -> str:
        return " ".join(pieces)

    def tokenize_continuation(self, text: str) -> list[str]:
        """Tokenizes text that follows another piece. A space separates them only if `text` starts with one."""
        return self.tokenize([text])[0]

    def detokenize_continuation(self, prompt_pieces: Sequence[str], pieces: Sequence[str]) -> str:
        """Returns the text that `pieces` append to that of `prompt_pieces`, with any space between the two."""
        prompt, text = self._detokenize_verbatim(prompt_pieces), self._detokenize_verbatim([*prompt_pieces, *pieces])
        return text[len(os.path.commonprefix([prompt, text])) :]

    def _detokenize_verbatim(self, pieces: Sequence[str]) -> str:
        """Like `detokenize`, but retains line breaks and repeated spaces if the tokenizer encodes them."""
        return self.detokenize(pieces)

    def get_display_text(self, piece: str) -> str:
        """Returns the label of `piece` in a visualization."""
        return piece

    def to_sentencepiece_form(self, piece: str) -> str:
        """Returns `piece` in SentencePiece's notation, for matching pieces across tokenizers."""
        return f"▁{piece}"

    def is_word_start(self, piece: str) -> bool:
        return True


class WordTokenizer(Tokenizer):
    """Normalizes text and splits it at whitespace."""

    kind = "words"

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return [normalize_text(line).split() for line in lines]


class SentencePieceTokenizer(Tokenizer):
    """SentencePiece BPE with byte fallback, so that no text encodes to <unk>."""

    kind = "sentencepiece"
    file_name = "sentencepiece.model"
    splits_words = True

    def __init__(self, model: bytes | None = None) -> None:
        import sentencepiece

        super().__init__(model)
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(cls, lines: Iterable[str], vocabulary_size: int, flag: str = "--vocab-size") -> SentencePieceTokenizer:
        """Learns at most `vocabulary_size` pieces; a small corpus yields fewer. Errors name the size as `flag`."""
        import sentencepiece

        model = io.BytesIO()
        sentencepiece.set_random_generator_seed(1)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(normalize_text, lines),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocabulary_size,
                hard_vocab_limit=False,
                input_sentence_size=MAX_TRAINING_SENTENCES,
                max_sentence_length=1 << 22,
                character_coverage=0.9999,
                byte_fallback=True,
                normalization_rule_name="identity",  # the default, NFKC, rewrites Chinese punctuation
                bos_id=BOS,
                pad_id=PAD,
                eos_id=EOS,
                unk_id=UNK,
                control_symbols=[MASK_SYMBOL],
                minloglevel=2,
            )
        except RuntimeError as error:
            size_match = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            reason = f"its character set requires at least {size_match[1]} pieces" if size_match else str(error)
            raise InputError(f"cannot learn {flag} {vocabulary_size} from the training text: {reason}") from None
        return cls(model.getvalue())

    def get_pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(len(self.processor))))

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return _encode_pieces([normalize_text(line) for line in lines], self.processor)

    def detokenize(self, pieces: Sequence[str]) -> str:
        expanded = [part for piece in pieces for part in (_MASK_BYTE_PIECES if piece == MASK_SYMBOL else (piece,))]
        # Byte pieces can decode to a line break, which would misalign all later output lines.
        return " ".join(self.processor.decode_pieces(expanded).split()) if pieces else ""

    def tokenize_continuation(self, text: str) -> list[str]:
        # A private-use character absorbs the word-start marker. Its five pieces are the marker and four bytes.
        return self.tokenize(["\U0010fffd" + text])[0][5:]

    def to_sentencepiece_form(self, piece: str) -> str:
        return piece

    def is_word_start(self, piece: str) -> bool:
        """Punctuation and Chinese characters count as separate words, as in BERT."""
        is_punctuation = not piece[0].isalnum() and not piece.startswith("<0x")
        return piece.startswith("▁") or is_punctuation or _is_chinese_character(piece[0])


class HuggingFaceTokenizer(Tokenizer):
    """The WordPiece tokenizer of an imported BERT."""

    kind = "huggingface"
    file_name = "tokenizer.json"
    mask_token = "[MASK]"
    splits_words = True

    def __init__(self, model: bytes | None = None) -> None:
        super().__init__(model)
        self.backend = import_extra("tokenizers", "huggingface").Tokenizer.from_buffer(model)
        self.backend.encode_special_tokens = True  # a literal [SEP] in the text stays text
        self.backend.no_truncation()
        self.backend.no_padding()

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return [self._encode_pieces(self.backend, normalize_text(line)) for line in lines]

    def _encode_pieces(self, backend: tokenizers.Tokenizer, text: str) -> list[str]:
        """`Encoding.tokens` would spell an added token as in the text rather than as in the vocabulary."""
        return list(map(self._get_piece, backend.encode(text, add_special_tokens=False).ids))

    def _get_piece(self, token_id: int) -> str:
        """Equals `id_to_piece[token_id]`, without building that table. `id_to_token` normalizes an added token."""
        added_token = self._added_tokens.get(token_id)
        return self.backend.id_to_token(token_id) if added_token is None else added_token.content

    @cached_property
    def _added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def id_to_piece(self) -> dict[int, str]:
        return {token_id: piece for piece, token_id in self.backend.get_vocab().items()}

    def detokenize(self, pieces: Sequence[str]) -> str:
        return self.backend.decoder.decode(list(pieces))

    def to_sentencepiece_form(self, piece: str) -> str:
        return f"▁{piece}" if self.is_word_start(piece) else piece[2:]

    def is_word_start(self, piece: str) -> bool:
        return not piece.startswith("##")


class ImportedSentencePieceTokenizer(SentencePieceTokenizer):
    """A pretrained translator's SentencePiece model, which applies its own normalization.

    The translator's vocabulary may also contain pieces of a second SentencePiece model.
    """

    kind = "imported_sentencepiece"

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return _encode_pieces(list(lines), self.processor)

    def detokenize(self, pieces: Sequence[str]) -> str:
        pieces = [piece for piece in pieces if piece != SPECIAL_SYMBOLS[UNK]]
        return " ".join(super().detokenize(pieces).replace("▁", " ").split())


class ImportedJsonTokenizer(HuggingFaceTokenizer):
    """The tokenizer.json of T5, BART, NLLB, RoBERTa or XLM-R."""

    kind = "imported_tokenizer_file"
    mask_token = MASK_SYMBOL

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return [self._encode_pieces(self.backend, line) for line in lines]

    @cached_property
    def _special_tokens(self) -> set[str]:
        return {token.content for token in self._added_tokens.values() if token.special}

    def _detokenize_verbatim(self, pieces: Sequence[str]) -> str:
        return super().detokenize([piece for piece in pieces if piece not in self._special_tokens])

    def detokenize(self, pieces: Sequence[str]) -> str:
        return " ".join(self._detokenize_verbatim(pieces).split())

    def to_sentencepiece_form(self, piece: str) -> str:
        return piece.replace("Ġ", "▁")

    def is_word_start(self, piece: str) -> bool:
        return piece.startswith(("▁", "Ġ"))


class LanguageModelTokenizer(HuggingFaceTokenizer):
    """The tokenizer.json of GPT-2 or Llama, which encodes all whitespace.

    A piece is its token with each whitespace character written as <U+XXXX>, since dictionary files and fairseq's
    commands split at whitespace. A token with the name of a reserved symbol is written in square brackets.
    """

    kind = "language_model_tokenizer_file"
    mask_token = MASK_SYMBOL

    @cached_property
    def id_to_piece(self) -> dict[int, str]:
        def escape_token(token: str) -> str:
            if token in (*SPECIAL_SYMBOLS, MASK_SYMBOL):
                return f"[{token}]"
            return _escape_whitespace(token)

        return {token_id: escape_token(token) for token, token_id in self.backend.get_vocab().items()}

    @cached_property
    def _piece_to_id(self) -> dict[str, int]:
        return {piece: token_id for token_id, piece in self.id_to_piece.items()}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The control tokens by their id in tokenizer.json. `tokenize` never returns them."""
        return {token_id: token.content for token_id, token in self._added_tokens.items() if token.special}

    @cached_property
    def _template_backend(self) -> tokenizers.Tokenizer:
        backend = HuggingFaceTokenizer(self.model).backend
        backend.encode_special_tokens = False
        return backend

    def _get_piece(self, token_id: int) -> str:
        return self.id_to_piece[token_id]

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        """A blank line has no pieces, as with every tokenizer."""
        return [self._encode_pieces(self.backend, line) if normalize_text(line) else [] for line in lines]

    def tokenize_template(self, text: str) -> list[str]:
        """Tokenizes a rendered chat template, in which the name of a control token denotes that token."""
        return self._encode_pieces(self._template_backend, text)

    def _detokenize_verbatim(self, pieces: Sequence[str]) -> str:
        return self.backend.decode([self._piece_to_id[piece] for piece in pieces if piece in self._piece_to_id])

    def detokenize(self, pieces: Sequence[str]) -> str:
        return " ".join(self._detokenize_verbatim(pieces).split())

    def get_display_text(self, piece: str) -> str:
        if piece not in self._piece_to_id:
            return piece
        text = self.backend.decode([self._piece_to_id[piece]], skip_special_tokens=False)
        return _escape_whitespace(text.translate(_WHITESPACE_LABELS))

    def to_sentencepiece_form(self, piece: str) -> str:
        text = self.get_display_text(piece)
        return f"▁{text.removeprefix('␣')}" if piece.startswith(("▁", "Ġ")) else text

    def is_word_start(self, piece: str) -> bool:
        """Line breaks, punctuation and Chinese characters count as separate words. Part of a character does not."""
        if piece.startswith(("▁", "Ġ")):
            return True
        character = self.get_display_text(piece)[:1]
        return not (character.isalnum() or character == "\ufffd") or _is_chinese_character(character)


class MosesBpeTokenizer(Tokenizer):
    """Moses tokenization followed by BPE, as in fairseq's pretrained WMT models. `model` is the settings as JSON."""

    kind = "moses_bpe"
    file_name = "moses_bpe.json"
    splits_words = True

    def __init__(self, model: bytes | None = None) -> None:
        super().__init__(model)
        self.settings = json.loads(model or b"")
        moses = import_extra("sacremoses", "moses")
        self.bpe = import_extra("subword_nmt.apply_bpe", "moses").BPE(io.StringIO(self.settings["codes"]))
        language = self.settings["language"]
        self.moses_tokenizer = moses.MosesTokenizer(language)
        self.moses_detokenizer = moses.MosesDetokenizer(language)
        self.punctuation_normalizer = moses.MosesPunctNormalizer(
            language, pre_replace_unicode_punct=True, post_remove_control_chars=True
        )

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        options = {"aggressive_dash_splits": self.settings["splits_dashes"], "escape": self.settings["escapes"]}
        if self.settings.get("normalizes_punctuation"):
            # A tab is a control character, and removing it would join two words.
            lines = [self.punctuation_normalizer.normalize(line.replace("\t", " ")) for line in lines]
        texts = (normalize_text(line).lower() if self.settings["lowers"] else normalize_text(line) for line in lines)
        return [self.bpe.segment_tokens(self.moses_tokenizer.tokenize(text, **options)) for text in texts]

    def detokenize(self, pieces: Sequence[str]) -> str:
        return self.moses_detokenizer.detokenize(f"{' '.join(pieces)} ".replace("@@ ", "").split())


TOKENIZERS = {
    tokenizer_class.kind: tokenizer_class
    for tokenizer_class in (
        Tokenizer,
        WordTokenizer,
        SentencePieceTokenizer,
        HuggingFaceTokenizer,
        ImportedSentencePieceTokenizer,
        ImportedJsonTokenizer,
        LanguageModelTokenizer,
        MosesBpeTokenizer,
    )
}
