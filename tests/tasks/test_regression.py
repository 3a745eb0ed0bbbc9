"""Regression, from a column of scores through every interface, checked against scipy."""

import json
import math
import random

import pytest
import transformers
from scipy import stats
from support import (
    SMALL_ENCODER_FLAGS,
    parse_output_lines,
    parse_validation_metric,
    run_cli,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError

BERT_FLAGS = f"--task notes_classification --arch notes_bert_small {SMALL_ENCODER_FLAGS} --lr 2e-3"
COLUMN_FLAGS = "--text-columns 1 --label-column 2"


def test_regression_learns_large_scores_and_matches_across_interfaces(tmp_path):
    """The targets are prices of about 300,000, in a table without a header."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["big", "old", "house"], k=6)) for _ in range(640)]
    prices = [250_000.5 + 30_000 * text.count("big") for text in texts]
    for name, row_slice in (("train.csv", slice(600)), ("valid.csv", slice(600, None))):
        (tmp_path / name).write_text(
            "".join(f"{text},{price}\n" for text, price in zip(texts[row_slice], prices[row_slice], strict=True))
        )
    split_flags = f"--train {tmp_path}/train.csv --valid {tmp_path}/valid.csv"
    checkpoint = tmp_path / "checkpoint_last.pt"
    run_cli_ok(f"prepare classification {split_flags} {COLUMN_FLAGS} --tokenizer words --dest {tmp_path}/d")
    run_training(tmp_path / "d", tmp_path, f"{BERT_FLAGS} --max-epoch 3 --batch-size 16")
    log = run_training(tmp_path / "d", tmp_path, f"{BERT_FLAGS} --max-epoch 6")

    lines = texts[600:]
    reference_scores = prices[600:]
    model = fairseq_plugin.load(checkpoint)
    predicted = model.classify(lines)
    assert predicted == pytest.approx(reference_scores, abs=60_000)
    assert math.isnan(model.classify(" "))
    expected = {
        "spearman": stats.spearmanr(predicted, reference_scores)[0],
        "pearson": stats.pearsonr(predicted, reference_scores)[0],
    }
    assert expected["pearson"] > 0.9
    report = model.evaluate(tmp_path / "valid.csv")
    output = run_fairseq("generate", f"{tmp_path}/d --task notes_classification --path {checkpoint} --gen-subset valid")
    for name, value in expected.items():
        assert report[name] == pytest.approx(100 * value)
        assert parse_validation_metric(log, name)[-1] == pytest.approx(100 * value, abs=0.05)
        assert float(output.rpartition(f"{name.title()} = ")[2][:5]) == pytest.approx(100 * value, abs=0.05)
    assert list(map(float, parse_output_lines(output, "T"))) == reference_scores

    run_cli_ok(f"export {checkpoint} --format huggingface --output {tmp_path}/out")
    exported_predictions = transformers.pipeline("text-classification", str(tmp_path / "out"))(
        lines, function_to_apply="none"
    )
    interactive_output = run_fairseq(
        "interactive", f"{tmp_path} --task notes_classification --path {checkpoint}", "\n".join(lines)
    )
    cli_scores = run_cli_ok(f"classify {checkpoint}", "\n".join(lines)).split()
    for scores in (
        parse_output_lines(output, "D"),
        parse_output_lines(interactive_output, "D"),
        cli_scores,
        [prediction["score"] for prediction in exported_predictions],
    ):
        assert list(map(float, scores)) == pytest.approx(predicted, rel=1e-4)
    assert "is a regressor, which does not support probabilities" in run_cli_expect_error(
        f"classify {checkpoint} --probability", "big"
    )
    with pytest.raises(InputError, match="reports no accuracy"):
        run_training(tmp_path / "d", tmp_path / "other", f"{BERT_FLAGS} --best-checkpoint-metric accuracy")


@pytest.mark.parametrize(
    ("labels", "flag", "kind", "message"),
    [
        ("0 1 1.0", "", "classes", "labels: 0, 1"),
        ("1 2 3 4 5", "", "classes", "could be classes or scores"),
        ("1 2 3 4 5", "--label-kind scores", "scores", "scores from 1 to 5"),
        ("0,5 1,25 3", "", "scores", "scores from 0.5 to 3"),
        ("1e-3 0.33333333333333331 -.5", "", "scores", "scores from -0.5 to 0.333"),
        ("1.1 1.2 2.1", "--label-kind classes", "classes", "labels: 1.1, 1.2, 2.1"),
        (" ".join(map(str, range(30))), "", None, "30 distinct integers, which could be classes or scores"),
        ("1,250 2,300 980", "", None, "line 1: the comma in '1,250' may be a thousands separator"),
        ("0.5 1.5 n/a 2.5", "", None, "line 3: 'n/a' is not a number"),
        ("\u22122.5 \uff11.5 0.5", "", "scores", "scores from -2.5 to 1.5"),
    ],
)
def test_numeric_label_column_kind_is_detected(tmp_path, labels, flag, kind, message):
    rows = (f"text {index}\t{label}\n" for index, label in enumerate(labels.split() * 20))
    (tmp_path / "a").write_text("".join(rows))
    command = f"prepare classification --train {tmp_path}/a {COLUMN_FLAGS} {flag} --tokenizer words --dest {tmp_path}/d"
    status, _, errors = run_cli(command)
    assert message in errors and status == (kind is None)
    if kind:
        assert ("scores" in json.loads((tmp_path / "d/fairseq-plugin.json").read_text())) == (kind == "scores")
        run_cli_ok(f"{command} --overwrite")


@pytest.mark.parametrize("first_label", ["NaN", "#DIV/0!", "about 2.5"])
def test_invalid_first_score_is_not_detected_as_header(tmp_path, first_label):
    (tmp_path / "a").write_text("".join(f"text\t{label}\n" for label in (first_label, 0.5, 1.5, 2.5)))
    assert f"line 1: {first_label!r} is not" in run_cli_expect_error(
        f"prepare classification --train {tmp_path}/a {COLUMN_FLAGS} --dest {tmp_path}/d"
    )
