"""Compares imported translators with transformers: token ids, logits of a padded batch, and greedy translations."""

import argparse
import tempfile
from itertools import batched
from pathlib import Path

import torch
from harness import run_command
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fairseq_plugin
from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids
from fairseq_plugin.utils.symbols import PAD

T5_PREFIX = "translate English to French: "
TASK_PREFIXES = {"google-t5/t5-small": T5_PREFIX, "google/flan-t5-small": T5_PREFIX, "facebook/bart-base": ""}
DECODING_STRIDE = 15
BATCH_SIZE = 32


class ParityCheck:
    """The Hugging Face model `model_name`, and its import in `checkpoint`."""

    def __init__(self, model_name: str, checkpoint: str) -> None:
        self.model_name = model_name
        self.task_prefix = TASK_PREFIXES[model_name]
        self.model = fairseq_plugin.load(checkpoint, "cpu")
        self.reference_model = AutoModelForSeq2SeqLM.from_pretrained(model_name)
        self.reference_tokenizer = AutoTokenizer.from_pretrained(model_name)

    def compare_ids_and_logits(self, sources: list[str], targets: list[str]) -> None:
        metadata = self.model.checkpoint.metadata
        vocabularies = self.model.vocabularies
        assert metadata.import_source and vocabularies.target
        external_ids = metadata.import_source["rows"][0]  # the Hugging Face id of each of the plugin's ids
        direction = self.model.resolve_direction("en", "fr")
        special_ids = build_special_token_ids(metadata.inference_config, vocabularies, direction)

        source_ids = list(map(special_ids.add_special_tokens, vocabularies.source.encode(sources)))
        expected_ids = self.reference_tokenizer([self.task_prefix + line for line in sources]).input_ids
        match_count = sum(
            external_ids[ids].tolist() == expected for ids, expected in zip(source_ids, expected_ids, strict=True)
        )

        source_tokens = pad_batch(source_ids[:BATCH_SIZE])
        target_ids = vocabularies.target.encode(targets[:BATCH_SIZE])
        decoder_tokens = pad_batch([[*special_ids.decoder_prefix, *ids] for ids in target_ids])
        reference_output = self.reference_model(
            external_ids[source_tokens], source_tokens != PAD, decoder_input_ids=external_ids[decoder_tokens]
        )
        expected_logits = reference_output.logits[decoder_tokens != PAD][:, external_ids]
        network = self.model.network
        hidden_states, _ = network.decoder.decode(decoder_tokens, network.encoder.encode(source_tokens))
        max_error = (network.decoder.output(hidden_states[: len(expected_logits)]) - expected_logits).abs().max()
        print(f"{self.model_name}: ids {match_count}/{len(sources)}, logits within {max_error:.1e}")

    def compare_greedy_translations(self, sources: list[str]) -> None:
        sources = sorted(sources, key=len)
        expected = []
        for lines in batched(sources, BATCH_SIZE, strict=False):
            prompts = [self.task_prefix + line for line in lines]
            batch = self.reference_tokenizer(prompts, padding=True, return_tensors="pt")
            output_ids = self.reference_model.generate(**batch, num_beams=1, max_length=300)
            expected += self.reference_tokenizer.batch_decode(output_ids, skip_special_tokens=True)
        actual = self.model.translate(sources, beam=1, as_is=True, target_lang="fr")
        mismatches = [pair for pair in zip(actual, map(str.strip, expected), strict=True) if pair[0] != pair[1]]
        truncations = [pair for pair in mismatches if max(pair).startswith(min(pair))]
        print(f"{len(mismatches)} of {len(sources)} greedy outputs differ, {len(truncations)} only by truncation")
        print(*(pair for pair in mismatches if pair not in truncations), sep="\n", flush=True)


def read_raw_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8").removesuffix("\n").split("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", metavar="PREFIX", help="PREFIX.en and PREFIX.fr hold newstest2014")
    args = parser.parse_args()
    sources = read_raw_lines(f"{args.prefix}.en")
    targets = read_raw_lines(f"{args.prefix}.fr")
    for model_name in TASK_PREFIXES:
        with tempfile.TemporaryDirectory() as temp_directory, torch.inference_mode():
            run_command(f"fairseq-plugin import {model_name} --output {temp_directory}/model.pt")
            parity_check = ParityCheck(model_name, f"{temp_directory}/model.pt")
            parity_check.compare_ids_and_logits(sources, targets)
            parity_check.compare_greedy_translations(sources[::DECODING_STRIDE])


if __name__ == "__main__":
    main()
