"""Measures the training speed and peak memory of LoRA, beside full fine-tuning and transformers with PEFT, on a CPU.

    python scripts/benchmarks/lora.py t5.pt google-t5/t5-small data

An update has up to 1,200 tokens, in fp32. LoRA's default splits them into two batches, as the last three variants do.
PEFT gets the same length-sorted batches, rank, alpha, matrices, dropout, gradient clipping, fused AdamW and malloc
settings, and uses the full softmax. The first update is not timed. Memory is the peak resident size above that after
the imports; for fairseq-train it includes loading and saving.
"""

import argparse
import importlib
import itertools
import json
import resource
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from harness import USER_DIR_FLAG, parse_job_report, run_interleaved
from torch import Tensor

RANK = 8
ALPHA = 32
DROPOUT = 0.1
UPDATE_FREQ = 2
SPLIT_FLAGS = f"--max-tokens 600 --update-freq {UPDATE_FREQ}"
LORA_FLAGS = f"--lora-rank {RANK} --lora-alpha {ALPHA} {SPLIT_FLAGS}"
VARIANT_FLAGS = {
    "full": "--max-tokens 1200",
    "lora-one-batch": f"--lora-rank {RANK} --lora-alpha {ALPHA} --max-tokens 1200",
    "lora": LORA_FLAGS,
    "lora-full-softmax": f"{LORA_FLAGS} --full-softmax",
}
PEER = "peft"
IGNORED_LABEL = -100


def get_peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def add_timer(function: Callable[..., Any], durations: list[float]) -> Callable[..., Any]:
    def call_and_time(*args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
        return result

    return call_and_time


def train_with_plugin(args: argparse.Namespace, durations: list[float]) -> tuple[list[int], float]:
    """Runs fairseq-train, and saves its batches for the peer. Returns their target counts and the imports' memory."""
    from fairseq.trainer import Trainer
    from fairseq_cli import train

    import fairseq_plugin
    from fairseq_plugin.checkpoint.files import read_checkpoint
    from fairseq_plugin.nn.translator import Translator
    from fairseq_plugin.utils.symbols import PAD, UNK

    fairseq_plugin.register()
    importlib.import_module("fairseq_plugin.backends.cpu.training.modules")
    import_mb = get_peak_mb()
    batches: list[Any] = []
    compute_loss = Translator.compute_loss

    def record_batch(network: Translator, source: Tensor, decoder_input: Tensor, target: Tensor, *options: Any) -> Any:
        batches.append((source, target))
        return compute_loss(network, source, decoder_input, target, *options)

    def train_epoch(cfg: Any, trainer: Trainer, *arguments: Any) -> Any:
        """Patches only now, since the fused kernels decline a network with a patched method."""
        trainer.train_step = add_timer(trainer.train_step, durations)
        with mock.patch.object(Translator, "compute_loss", record_batch):
            return upstream_train_epoch(cfg, trainer, *arguments)

    upstream_train_epoch = train.train
    with tempfile.TemporaryDirectory() as save_dir, mock.patch.object(train, "train", train_epoch):
        flags = (
            f"{USER_DIR_FLAG} --task notes_translation --arch notes_transformer --cpu --precision fp32 "
            f"--dropout {DROPOUT} --label-smoothing 0 --max-update {args.updates} --disable-validation "
            f"--no-epoch-checkpoints {VARIANT_FLAGS[args.job]}"
        )
        sys.argv = ["fairseq-train", args.data, "--init-from", args.checkpoint, "--save-dir", save_dir, *flags.split()]
        train.cli_main()

    import_source = read_checkpoint(args.checkpoint).metadata.import_source
    assert import_source is not None
    original_ids = import_source["rows"][0].clamp(min=0)
    # The peer reads each character that `prepare` added as <unk>.
    batches = [[ids.masked_fill(ids >= len(original_ids), UNK) for ids in batch] for batch in batches]
    peer_batches = [
        {
            "input_ids": original_ids[source],
            "attention_mask": source != PAD,
            "labels": original_ids[target].masked_fill(target == PAD, IGNORED_LABEL),
        }
        for source, target in batches
    ]
    torch.save(peer_batches, args.batch_file)
    return [int((target != PAD).sum()) for _, target in batches], import_mb


def train_with_peft(args: argparse.Namespace, durations: list[float]) -> tuple[list[int], float]:
    """Trains on the saved batches. Returns their target counts and the imports' memory."""
    from peft import LoraConfig, get_peft_model
    from transformers import T5ForConditionalGeneration

    from fairseq_plugin.utils.allocator import reuse_freed_memory

    reuse_freed_memory()
    import_mb = get_peak_mb()
    model = T5ForConditionalGeneration.from_pretrained(args.published_model, dropout_rate=DROPOUT, use_cache=False)
    for name, module in model.named_modules():  # the plugin's default has no attention or activation dropout
        if name.endswith("Attention"):
            module.dropout = 0.0
        elif name.endswith("DenseReluDense.dropout"):
            module.p = 0.0
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-3, fused=True)

    def run_update(update_batches: tuple[dict[str, Tensor], ...]) -> None:
        for batch in update_batches:
            model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    batches = torch.load(args.batch_file)
    for update_batches in itertools.batched(batches, UPDATE_FREQ, strict=True):
        add_timer(run_update, durations)(update_batches)
    return [int((batch["labels"] != IGNORED_LABEL).sum()) for batch in batches], import_mb


def run_job(args: argparse.Namespace) -> None:
    durations: list[float] = []
    token_counts, import_mb = (train_with_peft if args.job == PEER else train_with_plugin)(args, durations)
    timed_token_count = sum(token_counts[len(token_counts) // len(durations) :])
    print(json.dumps({"speed": timed_token_count / sum(durations[1:]), "memory": get_peak_mb() - import_mb}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="an imported T5")
    parser.add_argument("published_model", help="the name or directory that it was imported from")
    parser.add_argument("data", help="a data directory prepared with --vocab-from the checkpoint")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--batch-file", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return run_job(args)
    with tempfile.TemporaryDirectory() as directory:
        command = shlex.join(["python", *sys.argv, "--batch-file", f"{directory}/batches.pt"])
        results = run_interleaved({name: f"{command} --job {name}" for name in (*VARIANT_FLAGS, PEER)}, args.rounds)
    speeds, memories = (
        {name: statistics.median(parse_job_report(run)[key] for run in runs) for name, runs in results.items()}
        for key in ("speed", "memory")
    )
    print("| | target tokens/s | x PEFT | peak MB above the imports | of full fine-tuning |\n|---|---|---|---|---|")
    for name, speed in speeds.items():
        memory_cells = f"{memories[name]:,.0f} | {memories[name] / memories['full']:.0%}"
        print(f"| {name} | {speed:,.0f} | {speed / speeds[PEER]:.2f} | {memory_cells} |")


if __name__ == "__main__":
    main()
