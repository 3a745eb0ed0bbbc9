"""N-best lists and word alignment (`translate --json`), and the scoring of sentence pairs."""

import itertools
import json
import math
import re

import pytest
from support import read_pairs, run_cli, run_cli_expect_error, run_cli_ok, run_fairseq

import fairseq_plugin

FRENCH = "Il aime le chat."
ENGLISH = "He likes the cat."


@pytest.fixture(scope="module")
def model(translator):
    return fairseq_plugin.load(translator, "cpu")


def run_generate(data_directory, translator, flags):
    """Returns each sentence's hypotheses from fairseq-generate, as (text, natural-log score) pairs."""
    output = run_fairseq(
        "generate", f"{data_directory} --task notes_translation --path {translator} --precision fp32 {flags}"
    )
    hypotheses_by_id = {}
    for sentence_id, score, text in re.findall(r"^D-(\d+)\t(\S+)\t(.*)$", output, re.MULTILINE):
        hypotheses_by_id.setdefault(int(sentence_id), []).append((text, float(score) * math.log(2)))
    return [hypotheses_by_id[sentence_id] for sentence_id in sorted(hypotheses_by_id)]


def test_nbest_scores_and_alternatives_match_fairseq_generate(model, translator, translation_data, corpus):
    sources = [french for french, _ in read_pairs(corpus / "test.tsv")]
    results = model.translate(sources, json=True, nbest=3, as_is=True)
    for result, reference_hypotheses in zip(
        results, run_generate(translation_data, translator, "--nbest 5"), strict=True
    ):
        candidates = [result, *result["alternatives"]]
        reference_scores = dict(reversed(reference_hypotheses))
        texts = list(dict.fromkeys(text for text, _ in reference_hypotheses))[:3]
        assert [candidate["translation"] for candidate in candidates] == texts
        assert [candidate["score"] for candidate in candidates] == pytest.approx(
            [reference_scores[text] for text in texts], abs=1e-3
        )


def test_lenpen_ranks_like_fairseq_generate_and_score_stays_mean_log_prob(model, translator, translation_data, corpus):
    sources = [french for french, _ in read_pairs(corpus / "test.tsv")]
    output = run_cli_ok(f"translate {translator} --as-is --json --lenpen=-10", "\n".join(sources))
    results = list(map(json.loads, output.splitlines()))
    texts = [result["translation"] for result in results]
    assert (
        texts
        == [text for (text, _), *_ in run_generate(translation_data, translator, "--lenpen=-10")]
        != model.translate(sources)
    )
    assert results[0]["score"] == pytest.approx(model.score((sources[0], texts[0])), abs=1e-3)
    assert model.evaluate(corpus / "test.tsv", lenpen=-10)["bleu"] < model.evaluate(corpus / "test.tsv")["bleu"]
    assert "--lenpen must be from -10 to 10" in run_cli_expect_error(f"translate {translator} --lenpen nan", FRENCH)


def test_nbest_combines_sentence_hypotheses_by_score(model):
    sentences = [FRENCH, "Elle est contente."]
    scored_sentences = []
    for sentence, result in zip(sentences, model.translate(sentences, json=True, nbest=5), strict=True):
        candidates = [result, *result["alternatives"]]
        scored_sentences.append(
            [(candidate["translation"], model.score((sentence, candidate["translation"]))) for candidate in candidates]
        )
    combined_scores = {}
    for (left_text, left_score), (right_text, right_score) in itertools.product(*scored_sentences):
        log_prob = left_score * left_score.tokens + right_score * right_score.tokens
        combined_scores[f"{left_text} {right_text}"] = log_prob / (left_score.tokens + right_score.tokens)
    result = model.translate(" ".join(sentences), json=True, nbest=3)
    candidates = {candidate["translation"]: candidate["score"] for candidate in (result, *result["alternatives"])}
    assert candidates == pytest.approx(dict(sorted(combined_scores.items(), key=lambda item: -item[1])[:3]), abs=1e-3)


def test_nbest_increases_beam_size_and_works_with_fast(model):
    assert len(model.translate(FRENCH, json=True, nbest=8)["alternatives"]) > 4
    assert len(model.translate(FRENCH, json=True, nbest=3, fast=True)["alternatives"]) == 2


# ⟨…⟩ marks a word of the source, and the word of the translation that must be linked to it.
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("Il aime le ⟨chat⟩ vert.", "He likes the green ⟨cat⟩."),
        ("Il aime le chat. 😀 Elle aime le ⟨chat⟩.", "He likes the cat. 😀 She likes the ⟨cat⟩."),
        ('  - Il aime le <a id="chat">⟨chat⟩</a> vert.', '  - He likes the green <a id="chat">⟨cat⟩</a>.'),
        ("<p>42</p>\t<p>IL AIME LE ⟨CHAT⟩</p>", "<p>42</p>\t<p>HE LIKES THE ⟨CAT⟩</p>"),
        ("Il ai\u00adme\u200b   la ⟨\ufb02eur⟩.", "He likes the ⟨flower⟩."),
        ("Il aime le ⟨v&eacute;lo⟩.", "He likes the ⟨bicycle⟩."),
        ("Il aime le ⟨ve\u0301lo⟩.", "He likes the ⟨bicycle⟩."),
        (
            "Il aime le chat. Il aime la \ufb02eur. Il aime le ⟨chat⟩.",
            "He likes the cat. He likes the flower. He likes the ⟨cat⟩.",
        ),
        ("⟨J’aime⟩ le chat.", "I ⟨like⟩ the cat."),
        ("Il aime le chat à ⟨{city}⟩.", "He likes the cat in ⟨{city}⟩."),
    ],
)
def test_alignment_offsets_index_source_line_and_final_translation(model, source, target):
    line, text = (re.sub("[⟨⟩]", "", annotated) for annotated in (source, target))
    result = model.translate(line, json=True)
    assert result["translation"] == model.translate(line) == text
    expected_link = [[annotated.index("⟨"), annotated.index("⟩") - 1] for annotated in (source, target)]
    assert expected_link in [[link["source_span"], link["target_span"]] for link in result["alignment"]]
    for link in result["alignment"]:
        assert line[slice(*link["source_span"])] == link["source"]
        assert text[slice(*link["target_span"])] == link["target"]


def test_alignment_links_glossary_term_to_source_term(model):
    result = model.translate("le chat\tIl aime le chat.", json=True, glossary={"le chat": "Felix"})
    spans = [link["source_span"] for link in result["alignment"] if link["target"] == "Felix"]
    assert result["translation"].count("Felix") == 2 and spans == [[16, 23]]


def test_json_output_has_one_object_per_line(model, translator):
    lines = [FRENCH, "", "42\u2028", "Il aime le <b>vélo</b>."]
    output = run_cli_ok(f"translate {translator} --json --nbest 2", "\n".join(lines)).splitlines()
    results = list(map(json.loads, output))
    assert [result["translation"] for result in results] == model.translate(lines) and "vélo" in output[3]
    assert results[1] == {"translation": "", "score": 0, "alternatives": [], "alignment": []}
    assert len(results[0]["alternatives"]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--nbest 2", "requires --json"), ("--json --nbest 0", "in [1, "), ("--json --nbest 3 --beam 2", "--beam 3 or")],
)
def test_invalid_nbest_reports_error(translator, flags, message):
    assert message in run_cli_expect_error(f"translate {translator} {flags}", FRENCH)


@pytest.mark.parametrize("name", ["translator", "lstm_translator"])
def test_pair_scores_match_score_reference_and_exceed_mismatched_pairs(request, name, translation_data, corpus):
    checkpoint = request.getfixturevalue(name)
    pairs = read_pairs(corpus / "test.tsv")
    model = fairseq_plugin.load(checkpoint)
    scores = model.score(pairs)
    assert scores == pytest.approx(
        [score for ((_, score),) in run_generate(translation_data, checkpoint, "--score-reference")], abs=1e-3
    )
    mismatched_scores = model.score((source, pairs[index - 1][1]) for index, (source, _) in enumerate(pairs))
    assert sum(
        matched_score > mismatched_score
        for matched_score, mismatched_score in zip(scores, mismatched_scores, strict=True)
    ) >= 0.95 * len(pairs)


def test_invalid_pair_scores_negative_infinity_and_missing_tab_is_error(model, translator):
    lines = [f"{FRENCH}\t{ENGLISH}\tits licence", "", f"{FRENCH}\t", f"{FRENCH}\t" + "cat " * 1200, FRENCH]
    status, output, stderr = run_cli(f"score {translator} -s fr", "\n".join(lines))
    assert output.splitlines() == [f"{model.score((FRENCH, ENGLISH)):.4f}\t0", "", "-inf\t0", "-inf\t0"]
    assert model.score([("", "")]) == [-math.inf]
    assert status == 1 and "exceeds the model's maximum lengths" in stderr and "line 5: expected a source and" in stderr
