"""Prints the wall time of whole fairseq-train runs of the tiny model, and each run's final validation BLEU.

DATA is the data directory of Multi30k fr-en. The run "upstream" is the 12-epoch baseline whose BLEU is the target.
"""

import argparse
import re
from pathlib import Path

from harness import ADAM_FLAGS, UPSTREAM_TRANSLATOR_FLAGS, USER_DIR_FLAG, quote_path, run_command

UPSTREAM_FLAGS = f"{UPSTREAM_TRANSLATOR_FLAGS['tiny']} {ADAM_FLAGS} --num-workers 0"
PLUGIN_FLAGS = f"{USER_DIR_FLAG} --task notes_translation --arch notes_transformer_tiny"
BASELINE_FLAGS = (
    f"{UPSTREAM_FLAGS} --max-tokens 2048 --dropout 0.15 --lr 3e-3 --lr-scheduler inverse_sqrt --warmup-updates 600"
)
UPDATES_PER_EPOCH = 454  # at --max-tokens 1200


def build_tuned_upstream_flags(lr: float, epoch_count: int) -> str:
    """Returns upstream flags with the plugin's default batch size, dropout, clipping and linear learning rate decay."""
    return (
        f"{UPSTREAM_FLAGS} --max-tokens 1200 --dropout 0.05 --clip-norm 1 --weight-decay 0.1 --lr {lr} "
        f"--max-epoch {epoch_count} --lr-scheduler polynomial_decay --warmup-updates 600 "
        f"--total-num-update {epoch_count * UPDATES_PER_EPOCH}"
    )


RUN_FLAGS = {
    "upstream": f"{BASELINE_FLAGS} --max-epoch 12",
    # Short enough to interleave with the plugin's runs on a machine whose speed drifts.
    "upstream-epoch": f"{BASELINE_FLAGS} --max-epoch 1",
    **{
        f"upstream-{lr}-{epoch_count}": build_tuned_upstream_flags(lr, epoch_count)
        for lr in (0.002, 0.003, 0.005)
        for epoch_count in (5, 6, 8)
    },
    **{f"plugin-{epoch_count}": f"{PLUGIN_FLAGS} --max-epoch {epoch_count}" for epoch_count in (3, 4, 5)},
    **{
        f"{name}-{epoch_count}": f"{PLUGIN_FLAGS} --arch notes_lstm {attention_flag} --max-epoch {epoch_count}"
        for name, attention_flag in (("lstm", "--decoder-attention 1"), ("lstm-no-attention", "--decoder-attention 0"))
        for epoch_count in (5, 6, 7)
    },
    "plugin-3.5": f"{PLUGIN_FLAGS} --max-update {7 * UPDATES_PER_EPOCH // 2} --dropout 0.05",
    "plugin-4-full-softmax": f"{PLUGIN_FLAGS} --max-epoch 4 --full-softmax",
    "plugin-4-literal": f"{PLUGIN_FLAGS} --max-epoch 4 --literal-formulas",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("runs", nargs="+", choices=list(RUN_FLAGS))
    parser.add_argument("--flags", default="", help="extra flags for the plugin's runs, such as --precision fp32")
    args = parser.parse_args()
    data_directory = quote_path(args.data)
    for name in args.runs:
        save_dir = Path("runs/time-to-quality", name)
        if save_dir.exists():
            parser.error(f"save directory {save_dir} already exists, so fairseq-train would resume; remove it first")
        is_upstream = name.startswith("upstream")
        flags = RUN_FLAGS[name] if is_upstream else f"{RUN_FLAGS[name]} {args.flags}"
        training = run_command(f"fairseq-train {data_directory} {flags} --no-epoch-checkpoints --save-dir {save_dir}")
        checkpoint = save_dir / "checkpoint_last.pt"
        if is_upstream:  # import it, so that the same generator scores every run
            run_command(f"fairseq-plugin import {checkpoint} --data {data_directory} --output {save_dir}/imported.pt")
            checkpoint = save_dir / "imported.pt"
        generation = run_command(
            f"fairseq-generate {data_directory} {USER_DIR_FLAG} --task notes_translation --gen-subset valid "
            f"--path {checkpoint}"
        )
        bleu = re.findall(r"BLEU = (\S+)", generation.output)[-1]
        nll = re.findall(r"valid.*?nll_loss (\S+)", training.output)[-1]
        print(f"{name}: {training.seconds:.0f} s, validation BLEU {bleu}, NLL {nll} bits", flush=True)


if __name__ == "__main__":
    main()
