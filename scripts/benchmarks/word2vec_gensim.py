"""Compares word2vec with gensim's: wall time, WordSim-353 and analogies, at 100 dimensions and 5 epochs.

Both train on the same lowercased words. gensim's time excludes reading the text and building the vocabulary, and the
plugin's excludes `prepare`. The plugin's is the whole fairseq-train command, with startup, validation and saving.
gensim has no build for Python 3.14, so run this with a Python 3.13 that has it, and with the plugin's commands on PATH.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import smart_open
from gensim.models import KeyedVectors, Word2Vec
from harness import USER_DIR_FLAG, run_command

EPOCH_COUNT = 5

type TrainingResult = tuple[float, KeyedVectors]  # seconds, and the word vectors


def read_lines(path: str) -> list[str]:
    """Reads a plain or compressed file. The plugin's reader cannot be imported on gensim's Python version."""
    with smart_open.open(path, encoding="utf-8") as file:
        return list(file)


def write_tokenized_corpus(input_paths: list[str], output_path: Path) -> list[list[str]]:
    """Writes the lowercased words of each line that has any, and returns them."""
    lines = (line.lower().replace("<unk>", " ") for path in input_paths for line in read_lines(path))
    sentences = [words for line in lines if (words := re.findall(r"[a-z0-9]+(?:'[a-z]+)?", line))]
    output_path.write_text("".join(" ".join(words) + "\n" for words in sentences), encoding="utf-8")
    return sentences


def evaluate_vectors(vectors: KeyedVectors, directory: str) -> tuple[float, float]:
    """Returns the Spearman correlation on WordSim-353, and the analogy accuracy over the 30,000 most frequent words."""
    correlation = vectors.evaluate_word_pairs(f"{directory}/wordsim353.tsv")[1][0]
    accuracy = vectors.evaluate_word_analogies(f"{directory}/questions-words.txt", restrict_vocab=30000)[0]
    return correlation, accuracy


def train_with_gensim(sentences: list[list[str]], arch: str) -> TrainingResult:
    model = Word2Vec(vector_size=100, sg=arch == "notes_skipgram", workers=len(os.sched_getaffinity(0)))
    model.build_vocab(sentences)
    start_time = time.perf_counter()
    model.train(sentences, total_examples=len(sentences), epochs=EPOCH_COUNT)
    return time.perf_counter() - start_time, model.wv


def train_with_plugin(data_directory: Path, arch: str) -> TrainingResult:
    with tempfile.TemporaryDirectory() as save_dir:
        training = run_command(
            f"fairseq-train {data_directory} {USER_DIR_FLAG} --task notes_word2vec --arch {arch} "
            f"--max-epoch {EPOCH_COUNT} --no-epoch-checkpoints --save-dir {save_dir}"
        )
        print(arch, *re.findall("done training in .*", training.output), "without start-up")
        vectors_path = f"{save_dir}/vectors.txt"
        run_command(f"fairseq-plugin export {save_dir}/checkpoint_last.pt --format word2vec --output {vectors_path}")
        return training.seconds, KeyedVectors.load_word2vec_format(vectors_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs="+", required=True)
    parser.add_argument("--valid", nargs="+", required=True)
    parser.add_argument("--questions", required=True, help="the directory of wordsim353.tsv and questions-words.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--arch", nargs="+", default=["notes_cbow", "notes_skipgram"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        sentences = write_tokenized_corpus(args.train, Path(temp_directory, "train"))
        write_tokenized_corpus(args.valid, Path(temp_directory, "valid"))
        data_directory = Path(temp_directory, "data")
        preparation = run_command(
            f"fairseq-plugin prepare text --train {temp_directory}/train --valid {temp_directory}/valid "
            f"--tokenizer words --dest {data_directory}"
        )
        print(f"{sum(map(len, sentences)):,} words; prepare took {preparation.seconds:.1f} s")
        for arch in args.arch:
            results: dict[str, list[TrainingResult]] = {"gensim": [], "plugin": []}
            for _ in range(args.rounds):
                results["gensim"].append(train_with_gensim(sentences, arch))
                results["plugin"].append(train_with_plugin(data_directory, arch))
            for library, runs in results.items():
                median_seconds = statistics.median(seconds for seconds, _ in runs)
                correlation, accuracy = evaluate_vectors(runs[0][1], args.questions)
                scores = f"WordSim-353 {correlation:.3f}, analogies {accuracy:.1%}"
                print(f"{arch}, {library}: {median_seconds:.1f} s, {scores}")


if __name__ == "__main__":
    main()
