"""Multi-label classification and class weights, compared with scikit-learn, torch and transformers."""

import json
import random
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from server_support import serve_models
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight
from support import (
    SMALL_ENCODER_FLAGS,
    parse_output_lines,
    parse_validation_metric,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.criterions.class_weights import parse_class_weights
from fairseq_plugin.data.data_directory import read_labels
from fairseq_plugin.data.readers.multilabel import LabelListParser
from fairseq_plugin.evaluation.accuracy import compute_multilabel_metrics

BERT_FLAGS = f"--task notes_classification --arch notes_bert_small {SMALL_ENCODER_FLAGS} --lr 2e-3"
PREPARE_COMMAND = "prepare classification --tokenizer words --text-columns text"
LABEL_BY_WORD = {"goal": "ball games", "vote": "politics", "rain": "weather"}
LABELS = list(LABEL_BY_WORD.values())


def compute_sklearn_metrics(predictions, references, labels):
    y_true, y_pred = map(MultiLabelBinarizer(classes=labels).fit_transform, (references, predictions))
    return {
        "micro_f1": 100 * f1_score(y_true, y_pred, average="micro", zero_division=0),
        "macro_f1": 100 * f1_score(y_true, y_pred, average="macro", zero_division=0),
        "accuracy": 100 * accuracy_score(y_true, y_pred),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A classifier trained on synthetic topics. One row in six has a random label, so that no score is 100."""
    directory = tmp_path_factory.mktemp("multilabel")
    rng = random.Random(0)
    texts = [" ".join(rng.choices([*LABEL_BY_WORD, "a", "day", "of", "news"], k=4)) for _ in range(460)]
    references = [
        rng.sample(LABELS, 1) if index % 6 == 0 else [label for word, label in LABEL_BY_WORD.items() if word in text]
        for index, text in enumerate(texts)
    ]
    rows = [f"{text}\t{'|'.join(labels)}\n" for text, labels in zip(texts, references, strict=True)]
    (directory / "train.tsv").write_text("".join(["text\tlabels\n", *rows[:400]]))
    (directory / "valid.tsv").write_text("".join(["text\tlabels\n", *rows[400:]]))
    flags = f"--train {directory}/train.tsv --valid {directory}/valid.tsv --label-column labels"
    run_cli_ok(f"{PREPARE_COMMAND} {flags} --label-kind multilabel --dest {directory}/data")
    log = run_training(directory / "data", directory, f"{BERT_FLAGS} --max-epoch 4 --batch-size 16")
    return Namespace(
        directory=directory,
        checkpoint=directory / "checkpoint_last.pt",
        log=log,
        lines=texts[400:],
        references=references[400:],
        train_references=references[:400],
    )


def test_multilabel_metrics_equal_sklearn_in_every_interface(run):
    model = fairseq_plugin.load(run.checkpoint)
    predictions = model.classify(run.lines)
    assert {0, 1, 2} <= set(map(len, predictions))
    expected = compute_sklearn_metrics(predictions, run.references, LABELS)
    assert 75 < expected["micro_f1"] < 100
    report = json.loads(run_cli_ok(f"evaluate {run.checkpoint} --test {run.directory}/valid.tsv --json"))
    flags = f"--task notes_classification --path {run.checkpoint}"
    output = run_fairseq("generate", f"{run.directory}/data {flags} --gen-subset valid")
    validate_output = run_fairseq("validate", f"{run.directory}/data {flags} --log-format simple")
    for name, value in expected.items():
        assert report[name] == pytest.approx(value)
        assert parse_validation_metric(run.log, name)[-1] == pytest.approx(value, abs=0.01)
        assert f"{name.replace('_f1', ' F1')} = {value:.2f}" in output
        assert f"{name} {round(value, 2):g}" in validate_output
    assert parse_output_lines(output, "T") == [" ".join(labels) for labels in run.references]
    interactive_output = run_fairseq("interactive", f". {flags}", "\n".join(run.lines))
    for printed in (output, interactive_output):
        assert parse_output_lines(printed, "D") == [" ".join(labels) for labels in predictions]

    expected = compute_sklearn_metrics(model.classify(run.lines, threshold=0.05), run.references, LABELS)
    macro_f1 = model.evaluate(run.directory / "valid.tsv", threshold=0.05)["macro_f1"]
    assert macro_f1 == pytest.approx(expected["macro_f1"]) and macro_f1 != report["macro_f1"]


def test_multilabel_classify_command(run):
    probabilities = fairseq_plugin.load(run.checkpoint).probabilities("vote of rain day")
    labels = sorted(probabilities, key=probabilities.get, reverse=True)
    assert run_cli_ok(f"classify {run.checkpoint}", "vote of rain day\n\n") == f"{labels[0]}\t{labels[1]}\n\n"
    fields = run_cli_ok(f"classify {run.checkpoint} --probability --threshold 0", "vote of rain day").split("\t")
    assert fields[::2] == labels
    assert list(map(float, fields[1::2])) == pytest.approx([probabilities[label] for label in labels], abs=1e-4)
    assert "--threshold must be in [0, 1), got 50" in run_cli_expect_error(f"classify {run.checkpoint} --threshold 50")


def test_multilabel_export_matches_transformers(run, tmp_path):
    run_cli_ok(f"export {run.checkpoint} --format huggingface --output {tmp_path}/out")
    results = transformers.pipeline("text-classification", str(tmp_path / "out"), top_k=None)(run.lines)
    for result, probabilities in zip(
        results, fairseq_plugin.load(run.checkpoint).probabilities(run.lines), strict=True
    ):
        assert {entry["label"]: entry["score"] for entry in result} == pytest.approx(probabilities, abs=1e-4)


def test_multilabel_evaluate_reads_indicator_columns_and_json_lists(run, tmp_path):
    examples = list(zip(run.lines, run.references, strict=True))
    rows = [
        [str(index), text, *(str(int(label in labels)) for label in LABELS)]
        for index, (text, labels) in enumerate(examples)
    ]
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in [["id", "text", *LABELS], *rows]))
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": text, "tags": labels}) + "\n" for text, labels in examples)
    )
    model = fairseq_plugin.load(run.checkpoint)
    expected = model.evaluate(run.directory / "valid.tsv")
    assert model.evaluate(tmp_path / "a.csv") == model.evaluate(tmp_path / "a.jsonl") == expected


def test_multilabel_metrics_equal_sklearn_on_random_labels():
    rng = random.Random(0)
    labels = list("abcde")  # e never occurs
    for _ in range(20):
        predictions, references = ([rng.sample("abcd", rng.randrange(3)) for _ in range(6)] for _ in range(2))
        metrics = compute_multilabel_metrics(predictions, references, labels)
        del metrics["labels"]
        assert metrics == pytest.approx(compute_sklearn_metrics(predictions, references, labels))


@pytest.mark.parametrize(
    ("cell", "separator", "expected"),
    [
        ("joy, fear,", None, ["joy", "fear"]),
        ("joy|joy", None, ["joy"]),
        ("2 3", None, ["2", "3"]),
        ("[2 3]", None, ["2", "3"]),
        ("[2, 3]", "|", ["2", "3"]),
        ("[joy, fear]", None, ["joy", "fear"]),
        ("['joy' 'a, b']", None, ["joy", "a, b"]),
        ("""('joy', "it's")""", None, ["joy", "it's"]),
        ('["caf\\u00e9"]', None, ["café"]),
        ("[a]|[b]", None, ["[a]", "[b]"]),
        ("Arts, Culture|Sport", "|", ["Arts, Culture", "Sport"]),
        ("(2, 3)", None, ["2", "3"]),
        ("(2,)", None, ["2"]),
        ("(other)", None, ["(other)"]),
        ("set()", None, []),
        ("[]", None, []),
        (" ", None, []),
    ],
)
def test_multilabel_cell_is_split(cell, separator, expected):
    assert LabelListParser(separator).parse_labels(cell) == expected


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        (["a", "a, b|c"], "--label-kind multilabel", "line 3: the label column contains ',' and '|'"),
        (["a", "b", "a b"], "--label-kind multilabel", "pass --label-separator ' '"),
        (["a", "b", "a|b"], "--label-kind multilabel --label-separator ;", "pass --label-separator '|'"),
        (["[0, 1, 0]"], "--label-kind multilabel", "line 2: '[0, 1, 0]' is a multi-hot vector"),
        (["[null]"], "--label-kind multilabel", "must be a string or a number"),
        ([""], "--label-kind multilabel", "no row of --train has a label"),
        (["a|b", "A"], "--label-kind multilabel", "spelling variant"),
        (["a", "b", "a|b"], "", "Pass --label-kind multilabel"),
        (["a", "b"], "--label-separator |", "--label-separator '|' requires --label-kind multilabel"),
    ],
)
def test_multilabel_prepare_rejects_ambiguous_labels(tmp_path, cells, flags, message):
    rows = (f"text {index}\t{cell}\n" for index, cell in enumerate(cells * 10))
    (tmp_path / "a.tsv").write_text("".join(["text\tlabels\n", *rows]))
    command = f"{PREPARE_COMMAND} --train {tmp_path}/a.tsv --label-column labels {flags} --dest {tmp_path}/d"
    assert message in run_cli_expect_error(command)


def test_multilabel_prepare_reads_indicator_columns(tmp_path):
    rows = (f"text {index},{index % 2},{index % 3 == 0}\n" for index in range(30))
    (tmp_path / "a.csv").write_text("".join(["text,Toxic,threat\n", *rows]))
    command = f"{PREPARE_COMMAND} --train {tmp_path}/a.csv --label-column Toxic,threat --label-kind multilabel"
    run_cli_ok(f"{command} --dest {tmp_path}/d")
    assert read_labels(tmp_path / "d") == ["Toxic", "threat"]
    (tmp_path / "a.csv").write_text("text,Toxic,threat\nhello,1,-1\n")
    assert "line 2: the indicator column 'threat' must hold 0 or 1" in run_cli_expect_error(
        f"{command} --dest {tmp_path}/e"
    )


def build_training_step(data_directory, flags):
    """Returns the criterion in training mode, the model without dropout, and one batch."""
    fairseq_plugin.register()
    arguments = f"{data_directory} --max-epoch 1 {flags}".split()
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model).eval()
    criterion = task.build_criterion(cfg.criterion)
    task.load_dataset("train")
    return criterion, model, task.dataset("train").collater(list(range(30)))


def compute_training_loss(data_directory, flags):
    """Returns the loss of one batch, with that batch's logits and target."""
    criterion, model, sample = build_training_step(data_directory, f"{BERT_FLAGS} {flags}")
    return (
        criterion(model, sample)[0],
        model.network.compute_class_logits(sample["net_input"]["src_tokens"]),
        sample["target"],
    )


def test_balanced_class_weights_equal_sklearn(tmp_path):
    labels = ["ham"] * 24 + ["spam"] * 4 + ["other"] * 2
    rows = (f"text {index}\t{label}\n" for index, label in enumerate(labels))
    (tmp_path / "a.tsv").write_text("".join(["text\tlabel\n", *rows]))
    run_cli_ok(
        f"{PREPARE_COMMAND} --train {tmp_path}/a.tsv --valid {tmp_path}/a.tsv --label-column label --dest {tmp_path}/d"
    )
    balanced_weights = compute_class_weight("balanced", classes=np.unique(labels), y=labels).tolist()
    for flag_value, weights in (("balanced", balanced_weights), ("spam=5,Other=0.5", [1, 0.5, 5])):
        loss, logits, target = compute_training_loss(tmp_path / "d", f"--class-weights {flag_value}")
        expected = F.cross_entropy(logits, target.flatten(), torch.tensor(weights), reduction="sum")
        torch.testing.assert_close(loss, expected)


def test_class_weights_apply_to_tags(tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"w{index}\tO\nin\tO\nRome\tB-LOC\n\n" for index in range(30)))
    split_flags = f"--train {tmp_path}/a.conll --valid {tmp_path}/a.conll"
    run_cli_ok(f"prepare tagging --tokenizer words {split_flags} --dest {tmp_path}/d")
    losses = []
    for flags in ("", "--class-weights O=3,B-LOC=3"):
        torch.manual_seed(0)
        criterion, model, sample = build_training_step(
            tmp_path / "d", f"{BERT_FLAGS.replace('classification', 'tagging')} {flags}"
        )
        losses.append(criterion(model, sample)[0])
    torch.testing.assert_close(losses[1], 3 * losses[0])


def test_multilabel_class_weights_apply_to_positives(run):
    counts = torch.tensor([sum(label in labels for labels in run.train_references) for label in LABELS])
    loss, logits, target = compute_training_loss(run.directory / "data", "--class-weights balanced")
    positive_losses = -F.logsigmoid(logits) * (400 - counts) / counts
    torch.testing.assert_close(loss, torch.where(target, positive_losses, -F.logsigmoid(-logits)).sum())
    for flags, message in (
        ("--criterion cross_entropy", "does not support multi-label data"),
        ("--criterion cross_entropy --class-weights balanced", "does not support --class-weights"),
    ):
        with pytest.raises(InputError, match=message):
            compute_training_loss(run.directory / "data", flags)


@pytest.mark.parametrize(
    ("flag_value", "message"),
    [
        ("1,5", "must be balanced or a list"),
        ("eggs=2", "unknown label 'eggs'"),
        ("spam=2,Spam=3", "twice"),
        ("spam=0", "greater than 0"),
        ("spam=nan", "greater than 0"),
    ],
)
def test_invalid_class_weights_are_rejected(flag_value, message):
    with pytest.raises(InputError, match=message):
        parse_class_weights(flag_value, ["ham", "spam"])


def test_multilabel_classify_endpoint(run):
    model = fairseq_plugin.load(run.checkpoint, "cpu")
    with serve_models({"topics": model}) as client:
        results = client.post("/classify", json={"input": [*run.lines, ""]}).json()["results"]
        assert [result["labels"] for result in results] == [*model.classify(run.lines), []]
        (result,) = client.post("/classify", json={"input": "rain", "threshold": 0}).json()["results"]
        assert sorted(result["labels"]) == list(result["probabilities"]) == LABELS
        assert client.post("/classify", json={"input": "rain", "threshold": 2}).status_code == 400
