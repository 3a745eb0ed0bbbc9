"""Fixtures that keep the many short fairseq-train runs of this package fast."""

import pytest
import torch
from support import load_checkpoint_weights, run_training


@pytest.fixture(scope="session")
def prepare_subset(corpus, translation_data, prepare_once, tmp_path_factory):
    """Gives a function that prepares training pairs `start` to `end`, with the vocabulary of `translation_data`."""
    lines = (corpus / "train.tsv").read_text("utf-8").splitlines(keepends=True)

    def prepare_pairs(start, end):
        directory = tmp_path_factory.mktemp("subset")
        (directory / "train").write_text("".join(lines[start:end]), "utf-8")
        (directory / "valid").write_text("".join(lines[-4:]), "utf-8")
        flags = f"--train {directory}/train --valid {directory}/valid --vocab-from {translation_data}"
        return prepare_once(f"pairs-{start}-{end}", f"translation -s fr -t en {flags}")

    return prepare_pairs


@pytest.fixture(scope="session")
def data_30_pairs(prepare_subset):
    return prepare_subset(0, 30)


@pytest.fixture(scope="session")
def data_120_pairs(prepare_subset):
    return prepare_subset(30, 150)


@pytest.fixture(scope="session")
def minimal_flags():
    """A translator with one layer in each stack, for tests that do not depend on what it learns."""
    sizes = "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 16"
    return f"--task notes_translation --arch notes_transformer_tiny {sizes}"


@pytest.fixture
def assert_resume_is_bit_exact(tmp_path):
    """Gives a function that trains, trains again from the run's `checkpoint_name`, and compares the final weights.

    Only the uninterrupted run gets `initial_flags`. The function returns that run's output.
    """

    def compare_runs(data, flags, checkpoint_name, initial_flags=""):
        output = run_training(data, tmp_path / "uninterrupted", f"{flags} {initial_flags}")
        restore_file = tmp_path / "uninterrupted" / checkpoint_name
        run_training(data, tmp_path / "resumed", f"{flags} --restore-file {restore_file}")
        torch.testing.assert_close(
            load_checkpoint_weights(tmp_path / "resumed/checkpoint_last.pt"),
            load_checkpoint_weights(tmp_path / "uninterrupted/checkpoint_last.pt"),
            atol=0,
            rtol=0,
        )
        return output

    return compare_runs
