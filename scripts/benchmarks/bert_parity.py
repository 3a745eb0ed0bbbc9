"""Compares imported encoders with transformers: token ids and logits, on padded batches of sentences and of pairs."""

import argparse
import tempfile

import torch
import transformers
from harness import run_command

import fairseq_plugin
from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.convert.huggingface.encoder_vocabulary import compute_external_token_ids
from fairseq_plugin.pipelines.classification import ClassificationPipeline
from fairseq_plugin.text.line_reader import read_lines
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.text.tokenizers import HuggingFaceTokenizer
from fairseq_plugin.utils.symbols import PAD

DEFAULT_MODELS = (
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
BATCH_SIZE = 8
EMBEDDING_LINE_COUNT = 100


class ParityCheck:
    """The Hugging Face model `model_name`, and its import in `checkpoint`."""

    def __init__(self, model_name: str, checkpoint: str) -> None:
        self.model = fairseq_plugin.load(checkpoint, "cpu")
        class_name = transformers.AutoConfig.from_pretrained(model_name).architectures[0]
        self.reference_model = getattr(transformers, class_name).from_pretrained(model_name)
        self.reference_tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        vocabulary = self.model.vocabularies.source
        assert isinstance(vocabulary.tokenizer, HuggingFaceTokenizer)
        self.external_ids = torch.tensor(compute_external_token_ids(vocabulary.tokenizer, len(vocabulary)))

    def count_id_matches(self, sequences: list[list[int]], columns: list[list[str]]) -> int:
        """Counts the `sequences` of token ids that equal the reference tokenizer's encoding of `columns`."""
        expected_ids = self.reference_tokenizer(*columns).input_ids
        return sum(
            self.external_ids[ids].tolist() == expected for ids, expected in zip(sequences, expected_ids, strict=True)
        )

    def compute_max_error(self, tokens: torch.Tensor, expected: torch.Tensor) -> float:
        """Compares the head's logits, or the hidden states if there is no head, with the reference's `expected`."""
        network = self.model.network
        non_padding_mask = tokens != PAD
        if self.model.vocabularies.is_tagger:
            errors = network.compute_tag_logits(tokens) - expected[non_padding_mask]
        elif self.model.vocabularies.labels:
            errors = network.compute_class_logits(tokens) - expected
        elif network.lm_head:
            logits = network.compute_masked_lm_logits(tokens, non_padding_mask)
            errors = logits - expected[non_padding_mask][:, self.external_ids]
        else:
            hidden_states = network.extract_features(tokens).hidden_states
            errors = hidden_states[: non_padding_mask.sum()] - expected[non_padding_mask]
        return errors.abs().max().item()

    def compare_ids_and_logits(self, pairs: list[list[str]], column_count: int) -> None:
        vocabularies = self.model.vocabularies
        vocabularies.text_column_count = column_count
        inference_config = self.model.checkpoint.metadata.inference_config
        pipeline = ClassificationPipeline(self.model.pipeline.backend, vocabularies, inference_config)
        sequences = [pipeline.encode("\t".join(pair[:column_count])) for pair in pairs]
        columns = [[pair[index] for pair in pairs] for index in range(column_count)]
        batch = self.reference_tokenizer(*(texts[:BATCH_SIZE] for texts in columns), padding=True, return_tensors="pt")
        max_error = self.compute_max_error(pad_batch(sequences[:BATCH_SIZE]), self.reference_model(**batch)[0])
        print(
            f"  {column_count} column(s): equal ids on {self.count_id_matches(sequences, columns)} of {len(pairs)} "
            f"lines; max error on the first {BATCH_SIZE}, {max_error:.1e}"
        )
        normalized_columns = [list(map(normalize_text, texts)) for texts in columns]
        print(f"    against normalized text: {self.count_id_matches(sequences, normalized_columns)}")

    def compare_embeddings(self, lines: list[str]) -> None:
        """The reference is mean pooling with L2 normalization, as in the sentence-transformers model card."""
        batch = self.reference_tokenizer(lines, padding=True, return_tensors="pt")
        sums = (self.reference_model(**batch)[0] * batch.attention_mask[..., None]).sum(1)
        expected = torch.nn.functional.normalize(sums).numpy()
        max_error = abs(expected - self.model.embed(lines)).max()
        print(f"  max error in {len(lines)} sentence embeddings, {max_error:.1e}")


@torch.inference_mode()
def compare_model(model_name: str, checkpoint: str, pairs: list[list[str]]) -> None:
    parity_check = ParityCheck(model_name, checkpoint)
    print(model_name)
    for column_count in (1, 2):
        parity_check.compare_ids_and_logits(pairs, column_count)
    if parity_check.model.checkpoint.metadata.inference_config.pooling.l2_normalize:
        parity_check.compare_embeddings([pair[0] for pair in pairs[:EMBEDDING_LINE_COUNT]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tsv", help="a table with a header, and sentence pairs in its first two columns, such as MRPC")
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS, help="Hugging Face model names")
    args = parser.parse_args()
    pairs = [line.split("\t")[:2] for line in list(read_lines(args.tsv))[1:]]
    for model_name in args.models:
        with tempfile.TemporaryDirectory() as temp_directory:
            run_command(f"fairseq-plugin import {model_name} --output {temp_directory}/bert.pt")
            compare_model(model_name, f"{temp_directory}/bert.pt", pairs)


if __name__ == "__main__":
    main()
