"""Converts text to space-separated subwords and back, behind the interface that fairseq calls a "BPE"."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from fairseq.data.data_utils import post_process

from fairseq_plugin.generation.scorers import ScorerContext, TextWithContext
from fairseq_plugin.text.tokenizers import Tokenizer
from fairseq_plugin.text.vocabulary import Vocabularies


class TextCodec(Protocol):
    """What fairseq builds for --tokenizer and for --bpe."""

    def encode(self, text: str, /) -> str: ...

    def decode(self, text: str, /) -> str: ...


class LabelString(str):
    """Space-separated labels, which must not be detokenized."""


class BpeAdapter:
    """Applies the model's tokenizers. fairseq's --tokenizer runs around them, and its --bpe replaces them."""

    def __init__(
        self,
        vocabularies: Vocabularies,
        tokenizer: TextCodec | None,
        bpe: TextCodec | None,
        post_process_symbol: str | None,
        scorer_context: ScorerContext,
    ) -> None:
        """`post_process_symbol` is the value of --post-process. `scorer_context` is attached to each decoded text."""
        self.vocabularies = vocabularies
        self.tokenizer = tokenizer
        self.bpe = bpe
        self.post_process_symbol = post_process_symbol
        self.scorer_context = scorer_context

    def encode(self, text: str) -> str:
        text = self.tokenizer.encode(text) if self.tokenizer else text
        return self.bpe.encode(text) if self.bpe else " ".join(self.vocabularies.source.tokenizer.tokenize([text])[0])

    def decode(self, pieces: str) -> str:
        if isinstance(pieces, LabelString):
            return TextWithContext(pieces, self.scorer_context)
        output_tokenizer = (self.vocabularies.target or self.vocabularies.source).tokenizer
        text = self.bpe.decode(pieces) if self.bpe else output_tokenizer.detokenize(pieces.split())
        return TextWithContext(self.tokenizer.decode(text) if self.tokenizer else text, self.scorer_context)

    def override_tokenizers(self, vocabularies: Vocabularies) -> Vocabularies:
        """Returns `vocabularies` tokenized by this adapter, if --tokenizer, --bpe or --post-process is set."""
        if not (self.tokenizer or self.bpe or self.post_process_symbol):
            return vocabularies
        tokenizer = _AdapterTokenizer(self)
        source = replace(vocabularies.source, tokenizer=tokenizer)
        target = replace(vocabularies.target, tokenizer=tokenizer) if vocabularies.target else vocabularies.target
        return replace(vocabularies, source=source, target=target)


class _AdapterTokenizer(Tokenizer):
    def __init__(self, bpe_adapter: BpeAdapter) -> None:
        super().__init__()
        self.bpe_adapter = bpe_adapter
        self.splits_words = bool(bpe_adapter.bpe or bpe_adapter.vocabularies.source.tokenizer.splits_words)

    def tokenize(self, lines: Sequence[str]) -> list[list[str]]:
        return [self.bpe_adapter.encode(line).split() for line in lines]

    def detokenize(self, pieces: Sequence[str]) -> str:
        return str(self.bpe_adapter.decode(post_process(" ".join(pieces), self.bpe_adapter.post_process_symbol)))
