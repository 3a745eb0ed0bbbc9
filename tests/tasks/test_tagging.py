"""Tagging, from CoNLL files through every interface, checked against seqeval."""

import json
import random
import re

import pytest
from seqeval.metrics import f1_score
from support import (
    SMALL_ENCODER_FLAGS,
    load_checkpoint_weights,
    parse_output_lines,
    parse_validation_metric,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.text.entities import convert_to_iob2

BERT_FLAGS = f"--task notes_tagging --arch notes_bert_small {SMALL_ENCODER_FLAGS} --max-positions 24 --lr 3e-3"
PHRASES = {
    "O": ["we", "saw", "near", "and", ".", ",", "(", ")", "'s", "😀"],
    "PER": ["Ada King", "Zoë"],
    "LOC": ["Rome"],
}


def generate_tagged_sentence(rng, phrase_count):
    words = []
    tags = []
    for kind in rng.choices(list(PHRASES), [4, 1, 1], k=phrase_count):
        for index, word in enumerate(rng.choice(PHRASES[kind]).split()):
            words.append(word)
            tags.append("O" if kind == "O" else f"{'I' if index else 'B'}-{kind}")
    return words, tags


@pytest.fixture(scope="module")
def splits():
    """Every tenth sentence exceeds --max-positions."""
    rng = random.Random(0)
    sizes = {"train": 600, "valid": 40}
    return {
        name: [generate_tagged_sentence(rng, 6 if index % 10 else 60) for index in range(size)]
        for name, size in sizes.items()
    }


def prepare_tagging(directory, splits, flags="", map_tag=str):
    for name, sentences in splits.items():
        rows = (
            "".join(f"{word}\t{map_tag(tag)}\n" for word, tag in zip(*tagged_sentence, strict=True))
            for tagged_sentence in sentences
        )
        (directory / name).write_text("\n".join(rows), encoding="utf-8")
    run_cli_ok(
        f"prepare tagging {' '.join(f'--{name} {directory}/{name}' for name in splits)} {flags} --dest {directory}/data"
    )
    return directory / "data"


@pytest.fixture(scope="module")
def tag_data(tmp_path_factory, splits):
    return prepare_tagging(tmp_path_factory.mktemp("tagging"), splits, "--vocab-size 300")


@pytest.fixture(scope="module")
def tagger(tag_data):
    run_training(tag_data, tag_data.parent / "model", f"{BERT_FLAGS} --max-epoch 5")
    return tag_data.parent / "model/checkpoint_last.pt"


def test_tags_match_across_interfaces_and_f1_matches_seqeval(splits, tmp_path):
    # A tenth of the true tags are replaced, so that there are errors of every kind to count.
    rng = random.Random(0)
    checkpoint = tmp_path / "checkpoint_best.pt"
    lines = [" ".join(words) for words, _ in splits["valid"]]
    tag_names = ["O", "B-PER", "B-LOC", "I-PER"]
    reference_tags = [
        [rng.choice(tag_names) if rng.random() < 0.1 else tag for tag in tags] for _, tags in splits["valid"]
    ]
    reference_tags = list(map(convert_to_iob2, reference_tags))
    noisy_splits = {**splits, "valid": list(zip(map(str.split, lines), reference_tags, strict=True))}
    tag_data = prepare_tagging(tmp_path, noisy_splits, "--vocab-size 300")
    log = run_training(tag_data, tmp_path, f"{BERT_FLAGS} --max-update 14")
    predicted = fairseq_plugin.load(checkpoint).tag(lines)
    expected = 100 * f1_score(reference_tags, predicted)
    tag_lines = list(map(" ".join, predicted))
    assert 50 < expected < 99
    assert parse_validation_metric(log, "f1") == [pytest.approx(expected, abs=0.01)]
    assert fairseq_plugin.load(checkpoint).evaluate(tag_data.parent / "valid")["f1"] == pytest.approx(expected)
    assert run_cli_ok(f"tag {checkpoint}", "\n".join(["", *lines])).splitlines() == ["", *tag_lines]
    output = run_fairseq("generate", f"{tag_data} --task notes_tagging --path {checkpoint} --gen-subset valid")
    assert parse_output_lines(output, "T") == list(map(" ".join, reference_tags))
    assert parse_output_lines(output, "D") == tag_lines
    assert f"F1 = {expected:.2f}" in output.splitlines()[-1]
    output = run_fairseq("interactive", f"{tmp_path} --task notes_tagging --path {checkpoint}", "\n".join(["", *lines]))
    assert parse_output_lines(output, "D") == ["", *tag_lines]


@pytest.mark.parametrize("flag", ["", "--fast"])
def test_entity_offsets_index_the_original_string(tagger, flag):
    line = " 😀we\u00a0saw  (Zoe\u0308’s\u200b Ada\tKing,😀 near Ro\u00adme."
    result = json.loads(run_cli_ok(f"tag {tagger} --json {flag}", line))
    assert [(entity["type"], line[entity["start"] : entity["end"]]) for entity in result["entities"]] == [
        ("PER", "Zoe\u0308"),
        ("PER", "Ada\tKing"),
        ("LOC", "Ro\u00adme"),
    ]
    assert result["tags"] == ["O", "O", "B-PER", "B-PER", "I-PER", "O", "B-LOC"]


def test_sliding_windows_tag_every_word_of_long_line(tagger):
    words, tags = generate_tagged_sentence(random.Random(1), 2000)
    assert f1_score([tags], [fairseq_plugin.load(tagger).tag(" ".join(words))]) > 0.97


def test_tagging_resume_is_bit_exact(tag_data, tmp_path):
    flags = f"{BERT_FLAGS} --lr-scheduler fixed --max-update"
    run_training(tag_data, tmp_path / "uninterrupted", f"{flags} 6")
    for update_count in (3, 6):
        run_training(tag_data, tmp_path / "resumed", f"{flags} {update_count}")
    uninterrupted_weights, resumed_weights = (
        load_checkpoint_weights(tmp_path / name / "checkpoint_last.pt") for name in ("uninterrupted", "resumed")
    )
    assert all(weight.equal(resumed_weights[name]) for name, weight in uninterrupted_weights.items())


def test_frozen_elmo_learns_non_entity_tags_scored_by_accuracy(get_language_model, corpus, tmp_path):
    elmo = get_language_model("notes_elmo")
    tags_by_word = {"the": ".", "a": ".", "is": "...", "am": "..."}
    sentences = [(words := line.split(), words) for line in (corpus / "train.txt").read_text().splitlines()[:500]]
    data = prepare_tagging(
        tmp_path, {"train": sentences}, f"--vocab-from {elmo}", lambda word: tags_by_word.get(word, "other")
    )
    flags = f"--task notes_tagging --arch notes_elmo --init-from {elmo} --freeze-layers 2 --lr 0.02 --max-epoch 4"
    log = run_training(data, tmp_path, flags)
    assert parse_validation_metric(log, "accuracy")[-1] > 95 and not parse_validation_metric(log, "f1")
    checkpoint = tmp_path / "checkpoint_last.pt"
    output = run_fairseq("generate", f"{data} --task notes_tagging --path {checkpoint} --gen-subset valid")
    assert (
        float(re.search(r": accuracy = (.*)", output.splitlines()[-1])[1])
        == parse_validation_metric(log, "accuracy")[-1]
    )
    assert load_checkpoint_weights(checkpoint)["decoder.embed_tokens.weight"].equal(
        load_checkpoint_weights(elmo)["decoder.embed_tokens.weight"]
    )


def test_tagger_with_wrong_task_or_subcommand_is_an_error(tag_data, tagger, tmp_path):
    assert "is a tagger, which does not support classify" in run_cli_expect_error(f"classify {tagger}", "we")
    with pytest.raises(InputError, match="use --task notes_tagging"):
        run_training(tag_data, tmp_path, BERT_FLAGS.replace("notes_tagging", "notes_classification"))
    with pytest.raises(InputError, match="not a classifier"):
        run_fairseq("interactive", f"{tmp_path} --task notes_classification --path {tagger}", "we")
