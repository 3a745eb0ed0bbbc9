"""Compares an imported model with transformers on real prompts: token ids, outputs and, for a language model,
the logits of a padded batch and the perplexity of --fast.

    python scripts/benchmarks/generation_parity.py CHECKPOINT MODEL PROMPTS [--chat] [--own-settings] [--cache FILE]

CHECKPOINT is the import of the Hugging Face MODEL, and PROMPTS has one prompt per line. The search is greedy, unless
--own-settings selects the model's. `--new-tokens 0` keeps the model's maximum length. --cache stores the outputs of
transformers for a later run with the same arguments.
"""

import argparse
import json
import math
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import fairseq_plugin
from fairseq_plugin.backends.batching import pad_batch

BATCH_SIZE = 25
LOGITS_BATCH_SIZE = 8


@torch.inference_mode()
def generate_with_transformers(peer: Any, tokenizer: Any, prompts: list[str], args: argparse.Namespace) -> list[str]:
    has_encoder = peer.config.is_encoder_decoder
    tokenizer.padding_side = "right" if has_encoder else "left"
    settings: dict[str, Any] = {} if args.own_settings else {"do_sample": False, "num_beams": 1}
    if args.new_tokens:
        settings["max_new_tokens"] = args.new_tokens
    outputs: dict[str, str] = {}
    for batch in batched(sorted(prompts, key=len), BATCH_SIZE, strict=False):
        if args.chat:
            chats = [[{"role": "user", "content": prompt}] for prompt in batch]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        else:
            inputs = tokenizer(list(batch), padding=True, return_tensors="pt")
        ids = peer.generate(**inputs, **settings, pad_token_id=tokenizer.pad_token_id)
        new_ids = ids if has_encoder else ids[:, inputs["input_ids"].shape[1] :]
        outputs.update(zip(batch, tokenizer.batch_decode(new_ids, skip_special_tokens=True), strict=True))
    return [outputs[prompt] for prompt in prompts]


@torch.inference_mode()
def compute_max_logit_error(checkpoint_path: str, peer: Any, tokenizer: Any, prompts: list[str]) -> float:
    model = fairseq_plugin.load(checkpoint_path, device="cpu")
    tokenizer.padding_side = "right"
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    expected = peer(**inputs).logits[inputs.attention_mask.bool()]
    hidden_states, _ = model.network.decoder.decode(pad_batch(list(map(model.pipeline.encode, prompts))))
    plugin_ids = get_external_ids(model).argsort()[: expected.shape[1]]
    logits = model.network.decoder.output(hidden_states)[: len(expected), plugin_ids]
    return float((logits - expected).abs().max())


def get_external_ids(model: Any) -> torch.Tensor:
    """Returns the id in transformers of each of the plugin's token ids."""
    return model.checkpoint.metadata.import_source["rows"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--own-settings", action="store_true")
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()

    prompts = args.prompts.read_text(encoding="utf-8").splitlines()
    model = fairseq_plugin.load(args.checkpoint, device="cpu")
    is_language_model = model.vocabularies.target is None
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    external_ids = get_external_ids(model)
    id_pairs = zip(
        model.vocabularies.source.encode(prompts), tokenizer(prompts, add_special_tokens=False).input_ids, strict=True
    )
    print(f"same ids: {sum(external_ids[ids].tolist() == expected for ids, expected in id_pairs)} of {len(prompts)}")

    if args.cache and args.cache.is_file():
        expected_outputs = json.loads(args.cache.read_text(encoding="utf-8"))
    else:
        peer_class = AutoModelForCausalLM if is_language_model else AutoModelForSeq2SeqLM
        peer = peer_class.from_pretrained(args.model, dtype=torch.float32).eval()
        expected_outputs = generate_with_transformers(peer, tokenizer, prompts, args)
        if args.cache:
            args.cache.write_text(json.dumps(expected_outputs), encoding="utf-8")
        if is_language_model:
            error = compute_max_logit_error(args.checkpoint, peer, tokenizer, prompts[:LOGITS_BATCH_SIZE])
            print(f"largest logit error: {error:.1e}")

    outputs = model.generate(prompts, args.new_tokens or None, greedy=not args.own_settings, chat=args.chat)
    differences = [row for row in zip(prompts, outputs, expected_outputs, strict=True) if row[1] != row[2]]
    print(f"same output: {len(prompts) - len(differences)} of {len(prompts)}", *differences, sep="\n")
    if is_language_model and not args.chat:
        for fast in (False, True):
            scores = model.score(prompts, fast=fast)
            print(f"perplexity, {fast=}: {math.exp(-sum(scores) / sum(score.tokens for score in scores)):.2f}")


if __name__ == "__main__":
    main()
