"""The corpus filters of `prepare`, and its automatic validation split."""

import random

import pytest
from fairseq.data import data_utils
from support import run_cli, run_cli_expect_error, run_cli_ok

from fairseq_plugin.data.data_directory import read_vocabularies


@pytest.fixture(autouse=True)
def chdir_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_binarized_lines(directory, name):
    vocabulary = read_vocabularies(directory).source
    return [vocabulary.decode(ids.tolist()) for ids in data_utils.load_indexed_dataset(str(directory / name))]


def write_tsv(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")


@pytest.mark.parametrize("sentence_count", [30, 300, 100_000])
def test_held_out_split_is_disjoint_from_training(tmp_path, sentence_count):
    rng = random.Random(0)
    pairs = [
        (f"la phrase {rng.randrange(sentence_count)}", f"the sentence {rng.randrange(sentence_count)}")
        for _ in range(600)
    ]
    write_tsv(tmp_path / "all.tsv", pairs)
    run_cli_ok("prepare translation -s fr -t en --train all.tsv --tokenizer words --dest data")
    train = set(
        zip(*(read_binarized_lines(tmp_path / "data", f"train.fr-en.{side}") for side in ("fr", "en")), strict=True)
    )
    valid_sides = [(tmp_path / f"data/raw/valid.{side}").read_text().splitlines() for side in ("fr", "en")]
    held_out_texts = {*valid_sides[0], *valid_sides[1]}
    assert train == {pair for pair in pairs if held_out_texts.isdisjoint(pair)}
    assert set(zip(*valid_sides, strict=True)) <= set(pairs)
    assert 1 <= len(valid_sides[0]) <= 30
    assert len(train) > 0.75 * len(set(pairs))
    assert sentence_count < 100_000 or len(valid_sides[0]) == 30


def test_held_out_text_is_excluded_from_all_language_pairs(tmp_path):
    for language in ("en", "fr", "de"):
        write_tsv(tmp_path / f"all.{language}", [(f"{language} line {number}",) for number in range(200)])
    run_cli_ok("prepare translation --lang-pairs en-fr,en-de,de-fr --train all --tokenizer words --dest data")
    held_out_lines = {line for path in (tmp_path / "data/raw").iterdir() for line in path.read_text().splitlines()}
    train_lines = {
        line for path in (tmp_path / "data").glob("train*.idx") for line in read_binarized_lines(path.parent, path.stem)
    }
    assert len(held_out_lines) == 30
    assert len(train_lines) == 570
    assert held_out_lines.isdisjoint(train_lines)


def test_held_out_split_for_text_and_classification_retains_all_labels(tmp_path):
    write_tsv(tmp_path / "plain.txt", [(f"line {number % 150}",) for number in range(200)])
    run_cli_ok("prepare text --train plain.txt --dest text")
    train, valid = (read_binarized_lines(tmp_path / "text", split) for split in ("train", "valid"))
    assert len(valid) == 10
    assert len(train) == 190
    assert set(train).isdisjoint(valid)

    write_tsv(
        tmp_path / "labels.tsv",
        [("text", "label"), *((f"line {index}", f"kind {min(index, 37)}") for index in range(40))],
    )
    run_cli_ok("prepare classification --train labels.tsv --text-columns text --label-column label --dest labelled")
    assert sorted(read_binarized_lines(tmp_path / "labelled", "input0/valid")) == ["line 38", "line 39"]


def test_pair_filters_drop_and_report_unless_keep_all(tmp_path):
    valid_pairs = [(f"{number}只猫在睡觉。", f"{number} of the cats are asleep here.") for number in range(20)]
    invalid_pairs = [
        (f" {valid_pairs[3][0]}", valid_pairs[3][1]),
        ("Not translated.", "Not translated."),
        ("好。", "A long story. " * 9),
    ]
    write_tsv(tmp_path / "all.tsv", valid_pairs + invalid_pairs)
    command = "prepare translation -s zh -t en --train all.tsv --valid all.tsv --overwrite --dest data"
    log = run_cli(command)[2]
    for line, reason in enumerate(("as duplicates", "as untranslated", "by the length-ratio filter"), 21):
        assert f"train: dropped 1 {reason} (the first: all.tsv, line {line})" in log
    assert read_binarized_lines(tmp_path / "data", "train.zh-en.en") == [english for _, english in valid_pairs]
    assert len(read_binarized_lines(tmp_path / "data", "valid.zh-en.en")) == 23
    assert "train: kept 23" in run_cli(f"{command} --keep-all")[2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([("Un chat.", "A cat.")] * 3, "too few distinct lines"), ([("a b", "a b"), ("c", "c")], "add --keep-all")],
)
def test_prepare_rejects_corpus_with_no_usable_pairs(tmp_path, rows, message):
    write_tsv(tmp_path / "all.tsv", rows)
    assert message in run_cli_expect_error("prepare translation -s fr -t en --train all.tsv --dest data")
    assert not (tmp_path / "data").exists()
