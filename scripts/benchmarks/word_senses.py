"""Evaluates on WiC: a word has the same sense in two sentences if its embeddings have a high enough cosine.

The threshold is fitted on DIRECTORY/train.tsv, and accuracy is measured on DIRECTORY/valid.tsv. Text is lowercased.
"""

import argparse

import numpy as np

import fairseq_plugin
from fairseq_plugin.api import Model
from fairseq_plugin.text.line_reader import read_lines

EXAMPLE_SENTENCES = ["i ate an apple", "i'm using an apple phone"]
EXAMPLE_WORD_INDEX = 3


def compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return round(float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)), 5)


def score_pairs(model: Model, path: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair's cosine similarity, and its label: True if the senses are the same."""
    header, *records = (line.split("\t") for line in read_lines(path))
    rows = [dict(zip(header, record, strict=True)) for record in records]

    def embed_target_words(side: int) -> list[np.ndarray]:
        embeddings = model.embed([row[f"sentence{side}"].lower() for row in rows], words=True)
        return [vectors[int(row[f"index{side}"])] for vectors, row in zip(embeddings, rows, strict=True)]

    cosines = list(map(compute_cosine, embed_target_words(1), embed_target_words(2), strict=True))
    return np.array(cosines), np.array([row["label"] == "T" for row in rows])


def evaluate_model(model: Model, directory: str) -> None:
    train_cosines, train_labels = score_pairs(model, f"{directory}/train.tsv")
    threshold = max(np.unique(train_cosines), key=lambda value: np.mean((train_cosines >= value) == train_labels))
    valid_cosines, valid_labels = score_pairs(model, f"{directory}/valid.tsv")
    accuracy = np.mean((valid_cosines >= threshold) == valid_labels)
    first, second = model.embed(EXAMPLE_SENTENCES, words=True)
    example_cosine = compute_cosine(first[EXAMPLE_WORD_INDEX], second[EXAMPLE_WORD_INDEX])
    print(f"{model}: WiC {accuracy:.1%}; the two apples' cosine is {example_cosine:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIRECTORY")
    parser.add_argument("checkpoints", nargs="+")
    args = parser.parse_args()
    for checkpoint in args.checkpoints:
        evaluate_model(fairseq_plugin.load(checkpoint), args.directory)


if __name__ == "__main__":
    main()
