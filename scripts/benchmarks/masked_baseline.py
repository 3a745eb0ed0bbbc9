"""Compares a masked language model with a unigram baseline, on the same masked tokens of the test split."""

import argparse
import math

import torch
from fairseq import checkpoint_utils

import fairseq_plugin
from fairseq_plugin.utils.symbols import PAD, UNK


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="the data directory")
    args = parser.parse_args()
    fairseq_plugin.register()
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([args.checkpoint], {"data": args.data})
    model.eval()
    task.load_dataset("test")
    counts = torch.tensor(task.dictionary.count) + 1.0
    counts[: UNK + 1] = 0  # special symbols are never masked
    unigram_log_probs = (counts / counts.sum()).log()

    totals = {"model": torch.zeros(2), "unigram": torch.zeros(2)}  # NLL, and the number of correct predictions
    masked_count = 0
    for batch in task.get_batch_iterator(task.dataset("test"), max_tokens=2048).next_epoch_itr(shuffle=False):
        targets = batch["target"][batch["target"] != PAD]
        with torch.inference_mode():
            _, nll, correct_count = model(**batch["net_input"], target=batch["target"])
        totals["model"] += torch.stack([nll, correct_count])
        unigram_nll = -unigram_log_probs[targets].sum()
        totals["unigram"] += torch.stack([unigram_nll, (targets == unigram_log_probs.argmax()).sum()])
        masked_count += len(targets)
    for name, (nll, correct_count) in totals.items():
        perplexity = math.exp(nll / masked_count)
        accuracy = 100 * correct_count / masked_count
        print(f"{name}: perplexity {perplexity:.1f}, accuracy {accuracy:.1f}% of {masked_count:,} tokens")


if __name__ == "__main__":
    main()
