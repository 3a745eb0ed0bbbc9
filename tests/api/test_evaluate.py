"""`evaluate`, against the sacrebleu command, fairseq's commands and closed-form values."""

import gzip
import json
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import BIN_DIRECTORY, read_pairs, run_cli_expect_error, run_cli_ok, run_fairseq

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.evaluation.accuracy import compute_classification_metrics
from fairseq_plugin.evaluation.bleu import build_bleu, score_systems


def run_evaluate(arguments):
    return [json.loads(line) for line in run_cli_ok(f"evaluate {arguments} --json").splitlines()]


def run_sacrebleu(arguments):
    command = [BIN_DIRECTORY / "sacrebleu", *f"{arguments} -m bleu chrf -w 6".split()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def pairs(corpus):
    """A third of the references are mismatched, and the last source needs preprocessing."""
    test_pairs = read_pairs(corpus / "test.tsv")
    noisy_pairs = [
        (french, english if index % 3 else test_pairs[index - 1][1])
        for index, (french, english) in enumerate(test_pairs)
    ]
    return [*noisy_pairs, ("IL AIME LE CHAT. Elle est <b>contente</b>.", "He likes the cat. She is <b>happy</b>.")]


@pytest.fixture
def path_prefix(pairs, tmp_path):
    for language, lines in zip(("fr", "en"), zip(*pairs, strict=True), strict=True):
        write_lines(tmp_path / f"test.{language}", lines)
    return tmp_path / "test"


def translate_to_file(checkpoint, path_prefix, flags=""):
    output = path_prefix.with_name(f"{checkpoint.parent.name}.out")
    output.write_text(run_cli_ok(f"translate {checkpoint} --input {path_prefix}.fr {flags}"), encoding="utf-8")
    return output


def assert_matches_sacrebleu(report, stdout):
    for name, expected in zip(("bleu", "chrf"), json.loads(stdout), strict=True):
        assert report[name] == pytest.approx(expected["score"], abs=1e-5)
        assert 5 < report[name] < 95
        assert report["signatures"][name] == expected["signature"]


@pytest.mark.parametrize(
    ("decoding_flags", "evaluate_flags", "sacrebleu_flags"),
    [("", "", ""), ("--as-is --beam 1", "--sacrebleu-lowercase", "-lc")],
)
def test_bleu_chrf_and_signatures_match_sacrebleu(
    translator, path_prefix, decoding_flags, evaluate_flags, sacrebleu_flags
):
    (report,) = run_evaluate(f"{translator} --test {path_prefix} {decoding_flags} {evaluate_flags}")
    hypotheses = translate_to_file(translator, path_prefix, decoding_flags)
    assert_matches_sacrebleu(report, run_sacrebleu(f"{path_prefix}.en -i {hypotheses} {sacrebleu_flags}"))


def test_several_references_match_sacrebleu(translator, path_prefix, pairs, tmp_path):
    second_references = [english.replace("the ", "a ") for _, english in pairs[1:] + pairs[:1]]
    rows = ["\t".join([*pair, reference]) for pair, reference in zip(pairs, second_references, strict=True)]
    (report,) = run_evaluate(f"{translator} --test {write_lines(tmp_path / 'a.tsv', rows)} --columns 1,2,3")
    reference_paths = f"{path_prefix}.en {write_lines(tmp_path / 'second.en', second_references)}"
    hypotheses = translate_to_file(translator, path_prefix)
    assert_matches_sacrebleu(report, run_sacrebleu(f"{reference_paths} -i {hypotheses}"))
    assert "nrefs:2" in report["signatures"]["bleu"]


def test_blank_reference_is_not_scored():
    hypotheses = ["a b c d", "e f g h i"]
    references = [("a b c d x x x x x x", ""), ("e f g h i", "e f g")]
    (report,) = score_systems([hypotheses], references, build_bleu("en"))
    assert report["bleu"] == pytest.approx(100 * math.exp(1 - 15 / 9))


@pytest.mark.parametrize(("language", "sacrebleu_flags"), [("zh", "-l fr-zh"), ("ja", "-tok char")])
def test_bleu_tokenizer_follows_target_language(translator, path_prefix, pairs, tmp_path, language, sacrebleu_flags):
    state = torch.load(translator, weights_only=True)
    metadata = state["model"]["_extra_state"]
    metadata["lexicon"]["languages"][1] = language
    metadata["frame"]["target_languages"] = {language: []}
    torch.save(state, checkpoint := tmp_path / "model.pt")
    references = write_lines(tmp_path / f"test.{language}", (english.replace("the ", "这个") for _, english in pairs))
    (report,) = run_evaluate(f"{checkpoint} --test {path_prefix} --skip-language-check")
    assert_matches_sacrebleu(
        report, run_sacrebleu(f"{references} -i {translate_to_file(checkpoint, path_prefix)} {sacrebleu_flags}")
    )


def test_paired_bootstrap_matches_sacrebleu(translator, path_prefix):
    lstm_translator = Path(__file__).parents[1] / "checkpoint/format_1/lstm_translator.pt"  # a weaker system
    outputs = " ".join(str(translate_to_file(checkpoint, path_prefix)) for checkpoint in (translator, lstm_translator))
    sacrebleu_output = run_sacrebleu(f"{path_prefix}.en -i {outputs} --paired-bs -f text")
    baseline, candidate = fairseq_plugin.load(translator).evaluate(path_prefix, compare=[lstm_translator])
    scores = [
        (f"{report[name]:.6f}", f"{report['intervals'][name]:.6f}")
        for report in (baseline, candidate)
        for name in ("bleu", "chrf")
    ]
    assert scores == re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)", sacrebleu_output)
    stdout = run_cli_ok(f"evaluate {translator} {lstm_translator} --test {path_prefix}")
    assert re.findall(r"\(p = ([\d.]+)\)", stdout) == re.findall(r"\(p = ([\d.]+)\)", sacrebleu_output) != []
    assert f"BLEU = {candidate['bleu']:.2f}" in stdout and not baseline["p_values"]
    assert all(
        f" {signature}\n" in sacrebleu_output and signature in stdout for signature in candidate["signatures"].values()
    )


def test_evaluate_gives_equal_scores_for_every_file_format(translator, path_prefix, pairs, tmp_path):
    model = fairseq_plugin.load(translator)
    expected = model.evaluate(path_prefix)
    rows = ["\t".join(pair) for pair in pairs]
    json_lines = "".join(json.dumps({"translation": {"en": en, "fr": fr}}) + "\n" for fr, en in pairs)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json_lines.encode()))
    (tmp_path / "b.csv").write_text("English;French\n" + "".join(f'"{en}";"{fr}"\n' for fr, en in pairs), "cp1252")
    numbered_table = write_lines(tmp_path / "c.tsv", (f"{index}\t{en}\t{fr}" for index, (fr, en) in enumerate(pairs)))
    assert model.evaluate(tmp_path / "a.jsonl.gz") == expected
    assert model.evaluate(tmp_path / "b.csv", encoding="cp1252") == expected
    assert model.evaluate(numbered_table, columns=[3, 2]) == model.evaluate(numbered_table, columns="3,2") == expected
    assert (
        model.evaluate([write_lines(tmp_path / "d.tsv", rows[:9]), write_lines(tmp_path / "e.tsv", rows[9:])])
        == expected
    )


def test_multilingual_evaluate_infers_direction_from_file_name(translator, pairs, tmp_path):
    state = torch.load(translator, weights_only=True)
    state["model"]["_extra_state"]["frame"].update(
        source_languages={"fr": [], "en": []}, target_languages={"en": [], "fr": []}
    )
    torch.save(state, checkpoint := tmp_path / "model.pt")
    named_table = write_lines(tmp_path / "en-fr.tsv", (f"{en}\t{fr}" for fr, en in pairs))
    unnamed_table = write_lines(tmp_path / "plain.tsv", map("\t".join, pairs))
    assert run_evaluate(f"{checkpoint} --test {named_table} -s fr -t en") == run_evaluate(
        f"{checkpoint} --test {unnamed_table} -s fr -t en"
    )
    assert run_evaluate(f"{checkpoint} --test {named_table} -s en -t fr")[0]["target_lang"] == "fr"


def test_accuracy_and_f1_match_confusion_matrix(classifier, tmp_path):
    affirmative = "She likes the cat."
    negated = "I am not a baker."
    model = fairseq_plugin.load(classifier)
    assert model.classify([affirmative, negated]) == ["plain fact", "negated"]
    rows = (
        [(affirmative, "plain fact")] * 3
        + [(affirmative, "Negated")]
        + [(negated, "negated")] * 2
        + [(negated, "dated")] * 2
    )
    table = write_lines(
        tmp_path / "a.csv",
        ["id,label,review", *(f"{index},{label},{text}" for index, (text, label) in enumerate(rows))],
    )
    (report,) = run_evaluate(f"{classifier} --test {table}")
    assert report["accuracy"] == 100 * 5 / 8
    assert report["labels"]["negated"] == pytest.approx({"precision": 50, "recall": 200 / 3, "f1": 400 / 7, "lines": 3})
    assert report["f1"] == report["macro_f1"] == pytest.approx(100 * (6 / 7 + 4 / 7 + 0) / 3)
    assert model.evaluate(table, text_columns="review", label_column=2) == report
    assert model.evaluate(write_lines(tmp_path / "bare.tsv", map("\t".join, rows))) == report


def test_binary_f1_uses_second_label():
    scores = compute_classification_metrics(predictions="aabbb", references="abbbb", labels="ab")
    assert (scores["f1"], scores["macro_f1"]) == pytest.approx((600 / 7, (200 / 3 + 600 / 7) / 2))


def test_perplexity_matches_fairseq_eval_lm(get_language_model, text_data, corpus):
    checkpoint = get_language_model("notes_lstm_lm")
    text = corpus / "valid.txt"
    output = run_fairseq(
        "eval_lm", f"{text_data} --path {checkpoint} --task notes_language_modeling --gen-subset valid"
    )
    tokens, bits = re.search(r"Evaluated (\d+) tokens.*\(base 2\): ([\d.]+)", output, re.DOTALL).groups()
    (report,) = run_evaluate(f"{checkpoint} --test {text}")
    assert report["tokens"] == int(tokens) and math.log2(report["perplexity"]) == pytest.approx(float(bits), abs=1e-3)
    assert report["bits_per_character"] == pytest.approx(float(bits) * int(tokens) / len(text.read_text()), abs=1e-3)


def test_masked_lm_metrics_match_fairseq_validate(masked_lm, text_data, corpus):
    output = run_fairseq("validate", f"{text_data} --path {masked_lm} --task notes_masked_lm --precision fp32")
    (report,) = run_evaluate(f"{masked_lm} --test {corpus}/valid.txt")
    bits, accuracy = (float(re.findall(rf"\| {name} ([\d.]+)", output)[-1]) for name in ("loss", "accuracy"))
    assert (math.log2(report["perplexity"]), report["accuracy"]) == pytest.approx((bits, accuracy), abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "lines", "message"),
    [
        ("{translator}", ["", " "], "is empty"),
        ("{translator} --label-column 2", ["a\tb"], "is a translator, which does not accept --label-column"),
        ("{translator} {classifier}", ["Il aime.\tb"], "pass checkpoints of the same task"),
        ("{translator} absent.pt", ["a\tb"], "absent.pt not found"),
        ("{translator} -t de", ["a\tb"], "--target-lang de is not a language of this model"),
        ("{translator} --as-is", ["fr\ten", "a\tb", "chat " * 1200 + "\tb"], "test.tsv, line 3: 1201 tokens"),
        ("{classifier}", ["text\tlabel", "a\tdated", "b\tangry"], "test.tsv, line 3: unknown label 'angry'"),
        ("{classifier}", ["title\tbody\tlabel", "a\tb\tdated"], "pass --text-columns and --label-column"),
        ("{classifier} --text-columns 1,2 --label-column 3", ["a\tb\tdated"], "requires 1 --text-columns"),
    ],
)
def test_evaluate_error_names_the_cause(translator, classifier, tmp_path, arguments, lines, message):
    table = write_lines(tmp_path / "test.tsv", lines)
    assert message in run_cli_expect_error(
        f"evaluate {arguments.format(translator=translator, classifier=classifier)} --test {table}"
    )


def test_evaluate_rejects_examples_instead_of_paths(translator):
    with pytest.raises(InputError, match="must be a path"):
        fairseq_plugin.load(translator).evaluate([("Il aime le chat.", "He likes the cat.")])


def test_identical_systems_do_not_differ_significantly():
    outputs = ["the cat sat on the mat", "a dog barks at the moon"] * 5
    references = [["the cat sat on a mat"], ["the dog barks at the moon"]] * 5
    _, second_system = score_systems([outputs, outputs], references, build_bleu("en"))
    assert second_system["p_values"] == {"bleu": 1.0, "chrf": 1.0}
