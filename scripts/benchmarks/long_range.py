"""Prints and plots each language model's recall of a word against its distance, on synthetic text.

In "key7 a f c … ? key7", the word after "?" repeats the first word, one of 16 keys. The distractors in between are
either 8 filler words or other keys. Training distances are log-uniform.
"""

import argparse
import random
import tempfile
from pathlib import Path

from harness import USER_DIR_FLAG, run_command
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import fairseq_plugin

KEYS = [f"key{index}" for index in range(16)]
DISTRACTOR_SETS = {"fillers": list("abcdefgh"), "other keys": KEYS}
DISTANCES = 1, 2, 5, 10, 20, 35, 50, 100, 150, 200
AXIS_TICKS = 1, 2, 5, 10, 20, 50, 100, 200
SPLIT_SIZES = {"train": 20000, "valid": 200}
PROMPTS_PER_DISTANCE = 500
RNN_SIZE_FLAGS = "--decoder-embed-dim 64 --decoder-hidden-size 128"
MODEL_FLAGS = {
    "RNN": f"--arch notes_rnn_lm {RNN_SIZE_FLAGS}",
    "LSTM": f"--arch notes_lstm_lm {RNN_SIZE_FLAGS}",
    "Transformer": "--arch notes_transformer_lm --decoder-embed-dim 64 --decoder-ffn-embed-dim 128 --decoder-layers 2 "
    "--decoder-attention-heads 4",
}


def sample_example(distance: int, distractors: list[str]) -> tuple[str, str]:
    """Returns a prompt, and the key that follows it."""
    key = random.choice(KEYS)
    return " ".join([key, *random.choices(distractors, k=distance), "?"]), key


def measure_recall(checkpoint: Path, distance: int, distractors: list[str]) -> float:
    """Returns the percentage of prompts whose most probable next word is their key."""
    prompts, keys = zip(*(sample_example(distance, distractors) for _ in range(PROMPTS_PER_DISTANCE)), strict=True)
    rankings = fairseq_plugin.load(checkpoint).next_word(prompts, top=1)
    return 100 * sum(ranking[0][0] == key for ranking, key in zip(rankings, keys, strict=True)) / len(keys)


def prepare_data(distractors: list[str], directory: str) -> None:
    for split, line_count in SPLIT_SIZES.items():
        lines = []
        for _ in range(line_count):
            prompt, key = sample_example(round(max(DISTANCES) ** random.random()), distractors)
            lines.append(f"{prompt} {key}\n")
        Path(directory, split).write_text("".join(lines))
    run_command(
        f"fairseq-plugin prepare text --train {directory}/train --valid {directory}/valid --tokenizer words "
        f"--dest {directory}/data"
    )


def train_and_plot_models(axes: Axes, distractors: list[str], directory: str) -> None:
    random.seed(1)
    prepare_data(distractors, directory)
    for (name, flags), marker in zip(MODEL_FLAGS.items(), "os+", strict=True):
        run_command(
            f"fairseq-train {directory}/data {USER_DIR_FLAG} --task notes_language_modeling {flags} --dropout 0 "
            f"--max-tokens 1200 --max-epoch 2 --save-dir {directory}/{name}"
        )
        checkpoint = Path(directory, name, "checkpoint_last.pt")
        recalls = [measure_recall(checkpoint, distance, distractors) for distance in DISTANCES]
        print(axes.get_title(), name, dict(zip(DISTANCES, recalls, strict=True)), flush=True)
        axes.plot(DISTANCES, recalls, marker=marker, markerfacecolor="none", label=name)
    axes.axhline(100 / len(KEYS), color="grey", linestyle=":", label="chance")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="path of the image to write")
    args = parser.parse_args()
    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    subplots = figure.subplots(1, len(DISTRACTOR_SETS), sharey=True)
    for axes, (name, distractors) in zip(subplots, DISTRACTOR_SETS.items(), strict=True):
        axes.set(title=f"Across {name}", xscale="log", xlabel="words between key and question", ylim=(0, 105))
        axes.set_xticks(AXIS_TICKS, list(map(str, AXIS_TICKS)))
        with tempfile.TemporaryDirectory() as temp_directory:
            train_and_plot_models(axes, distractors, temp_directory)
    subplots[0].set_ylabel("keys recalled, %")
    subplots[0].legend(frameon=False, loc="center left")
    figure.savefig(args.output)


if __name__ == "__main__":
    main()
