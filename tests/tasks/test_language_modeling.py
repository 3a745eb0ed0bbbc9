import math
import re
import shutil
from argparse import Namespace

import pytest
import torch
from fairseq import checkpoint_utils
from support import (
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
from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.utils.symbols import EOS, PAD

TASK_FLAG = "--task notes_language_modeling"
NGRAM_FLAGS = f"{TASK_FLAG} --arch notes_ngram"


def prepare_text(directory, lines, flags="--tokenizer words"):
    (directory / "text").write_text("\n".join(lines) + "\n", encoding="utf-8")
    split_flags = " ".join(f"--{split} {directory}/text" for split in ("train", "valid", "test"))
    run_cli_ok(f"prepare text {split_flags} {flags} --dest {directory}/d")
    return directory / "d"


def run_eval_lm(data, checkpoint, flags=TASK_FLAG):
    """Returns the token count and the sum of their natural-log probabilities."""
    output = run_fairseq("eval_lm", f"{data} --path {checkpoint} --num-workers 0 {flags}")
    count_text, bits_per_token = re.search(
        r"Evaluated ([\d,]+) tokens.*\(base 2\): ([\d.]+)", output, re.DOTALL
    ).groups()
    token_count = int(count_text.replace(",", ""))
    return token_count, -token_count * float(bits_per_token) * math.log(2)


def test_unsmoothed_bigram_matches_notes_example(tmp_path):
    data = prepare_text(tmp_path, ["词性 是 动词", "判断 单词 的 词性", "磁性 很强 的 磁铁", "北京 的 词性 是 名词"])
    run_training(data, tmp_path, f"{NGRAM_FLAGS} --order 2 --smoothing none")
    assert (
        run_cli_ok(f"next-word {tmp_path}/checkpoint_last.pt --top 2", "判断 这个 词 的")
        == "词性\t0.6667\t磁铁\t0.3333\n"
    )


def test_add_one_bigram_matches_notes_example(tmp_path):
    data = prepare_text(tmp_path, ["the cat sat on the mat", "the dog sat on the log"])
    run_training(data, tmp_path, f"{NGRAM_FLAGS} --order 2 --smoothing add-one")
    probabilities = dict(fairseq_plugin.load(tmp_path / "checkpoint_last.pt").next_word("the", top=20))
    assert probabilities["cat"] == pytest.approx(2 / 13)  # </s> and <unk> make |V| = 9
    del probabilities["</s>"]
    assert len(probabilities) == 7 and probabilities["cat"] / sum(probabilities.values()) == pytest.approx(2 / 11)


def test_score_matches_eval_lm_and_is_batch_invariant(language_model, corpus, tmp_path):
    lines = (corpus / "valid.txt").read_text().splitlines()
    lines += ["", " ".join(lines * 6)]  # a blank line, and one past every position limit
    model = fairseq_plugin.load(language_model)
    scores = model.score(lines)
    assert scores[-1].tokens > 1024 and scores[-2].tokens == 0
    token_count, total_log_prob = run_eval_lm(
        prepare_text(tmp_path, lines, f"--vocab-from {language_model}"), language_model
    )
    assert token_count == sum(score.tokens for score in scores)
    assert sum(scores) == pytest.approx(total_log_prob, rel=1e-4)
    assert [model.score(line) for line in lines[:5]] == pytest.approx(scores[:5], abs=1e-4)


def test_score_matches_upstream_language_modeling_task(language_model, text_data, corpus):
    flags = "--task language_modeling --sample-break-mode eos --gen-subset valid"
    scores = fairseq_plugin.load(language_model).score((corpus / "valid.txt").read_text().splitlines())
    assert run_eval_lm(text_data, language_model, flags)[1] == pytest.approx(sum(scores), rel=1e-4)


def test_score_ranks_real_sentence_above_shuffled_and_nonsense(language_model):
    lines = ["She likes the cat.", "cat likes She the.", "Zorp flim the blick.", "Zorp flim."]
    rows = [line.split("\t") for line in run_cli_ok(f"score {language_model}", "\n".join(lines)).splitlines()]
    real_score, *other_scores = (float(score) for score, _ in rows)
    assert real_score > max(other_scores) + 3 and {unknown_count for _, unknown_count in rows} == {"0"}


def test_next_word_distribution_is_normalized_and_interactive_continues_prompt(language_model):
    model = fairseq_plugin.load(language_model, "cpu")
    prompt = torch.tensor([[EOS, *model.vocabularies.source.encode(["She likes"])[0]]])
    log_probs = model.network.compute_next_log_probs(prompt)
    assert float(log_probs.exp().sum()) == pytest.approx(1, abs=1e-5)
    top_word = model.vocabularies.source.decode([int(log_probs.argmax())])
    assert model.next_word("She likes")[0][0] == top_word
    flags = f". {TASK_FLAG} --path {language_model} --beam 1 --buffer-size 2 --batch-size 2 --max-len-b 2"
    first, second = parse_output_lines(run_fairseq("interactive", flags, "She likes\nWe do not like the\n"), "D")
    assert first.startswith(f"She likes {top_word}") and re.fullmatch(r"We do not like the \w+.*", second)


def test_prompt_continuation_scores_match_upstream_generator(language_model):
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([str(language_model)])
    generator = task.build_generator([models[0].eval()], Namespace(beam=3, max_len_b=6))
    for lines in (["She likes", "We do"], ["I am not a student . She likes the cat . We do not like the"], [""]):
        prompts = pad_batch([[EOS, *ids] for ids in task.vocabularies.source.encode(lines)])
        sample = {"net_input": {"src_tokens": prompts, "src_lengths": (prompts != PAD).sum(1)}}
        scores_by_generator = []
        for is_plain_beam_search in (True, False):
            generator.is_plain_beam_search = is_plain_beam_search
            scores_by_generator.append(
                [
                    [hypothesis["score"], hypothesis["positional_scores"]]
                    for row in generator.generate(models, sample)
                    for hypothesis in row
                ]
            )
        torch.testing.assert_close(*scores_by_generator, atol=1e-4, rtol=0)


def test_next_word_joins_subwords_into_words(tmp_path):
    lines = ["a giraffe ran"] * 5 + ["a gazelle ran"] * 3 + ["a gaze ran"] * 2
    run_training(
        prepare_text(tmp_path, lines, "--vocab-size 274"), tmp_path, f"{NGRAM_FLAGS} --order 9 --smoothing none"
    )
    model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt")
    assert len(model.vocabularies.source.encode(["gazelle"])[0]) > 3
    predictions, blank_predictions = model.next_word(["a", ""], top=3)
    assert predictions == [
        (word, pytest.approx(probability)) for word, probability in (("giraffe", 0.5), ("gazelle", 0.3), ("gaze", 0.2))
    ]
    assert blank_predictions == []


def test_score_counts_unknown_words(word_data, tmp_path):
    run_training(word_data, tmp_path, NGRAM_FLAGS)
    output = run_cli_ok(f"score {tmp_path}/checkpoint_last.pt", "cat eats\n\ncat zorp </s>\n")
    assert [line.partition("\t")[2] for line in output.splitlines()] == ["0", "", "2"]
    assert "has no word vectors" in run_cli_expect_error(f"embed {tmp_path}/checkpoint_last.pt", "cat")
    assert "does not support translate" in run_cli_expect_error(f"translate {tmp_path}/checkpoint_last.pt", "cat")


@pytest.mark.parametrize("arch", ["notes_ngram", "notes_nnlm", "notes_transformer_lm --decoder-layers 1"])
def test_upstream_task_trains_language_models(word_data, tmp_path, arch):
    flags = f"--task language_modeling --arch {arch} --tokens-per-sample 20 --optimizer adam --lr 2e-3 --max-tokens 400"
    (loss,) = parse_validation_metric(run_training(word_data, tmp_path, f"{flags} --max-update 15"), "loss")
    assert loss < 3.7  # word frequencies alone give 4.0 bits
    model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt")
    assert model.score("cat eats dog runs cow purrs") > model.score("cat cat parks bus bus eats")


@pytest.mark.parametrize("arch", ["notes_ngram", "notes_lstm_lm", "notes_transformer_lm"])
def test_shallow_fusion_matches_upstream_generator(arch, translation_data, corpus, translator, tmp_path):
    lm_data = prepare_text(tmp_path, ["I like the garden today."] * 20, f"--vocab-from {translator}")
    run_training(lm_data, tmp_path, f"{TASK_FLAG} --arch {arch} --max-update 6")
    flags = f"{translation_data} --path {translator} --max-len-b 9 --beam 2"
    fusion_flags = f"{flags} --lm-path {tmp_path}/checkpoint_last.pt --lm-weight 0.7"
    fused_hypotheses = parse_output_lines(run_fairseq("generate", f"{fusion_flags} --task notes_translation"), "H")
    assert fused_hypotheses == parse_output_lines(run_fairseq("generate", f"{fusion_flags} --task translation"), "H")
    assert fused_hypotheses != parse_output_lines(run_fairseq("generate", f"{flags} --task notes_translation"), "H")


def test_shallow_fusion_with_different_vocabulary_is_an_error(translation_data, translator, get_language_model):
    flags = (
        f"{translation_data} --task notes_translation --path {translator} --lm-path {get_language_model('notes_ngram')}"
    )
    with pytest.raises(InputError, match="vocabulary of --lm-path differs"):
        run_fairseq("generate", flags)


def test_elmo_embeddings_are_contextual(get_language_model):
    lines = ["I ate an apple", "I'm using an apple phone"]
    fruit_vectors, phone_vectors = fairseq_plugin.load(get_language_model("notes_elmo")).embed(lines, words=True)
    assert (fruit_vectors.shape, phone_vectors.shape) == ((4, 64), (5, 64)) and abs(
        fruit_vectors[3] - phone_vectors[3]
    ).max() > 0.05


@pytest.mark.parametrize(
    "flags", ["--init-from {} --freeze-layers 2", "--finetune-from-model {} --decoder-embed-dim 32"]
)
def test_elmo_classifier_learns_layer_mixing_weights(get_language_model, classification_data, tmp_path, flags):
    elmo = shutil.copy(get_language_model("notes_elmo"), tmp_path / "elmo.pt")
    command = f"--task notes_classification --arch notes_elmo {flags.format(elmo)} --lr 0.01 --max-epoch 2"
    assert parse_validation_metric(run_training(classification_data, tmp_path, command), "accuracy")[-1] > 90
    parent_weights = load_checkpoint_weights(elmo)
    child_weights = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")
    is_lstm_weight_unchanged = [
        torch.equal(parent_weights[name], child_weights[name]) for name in child_weights if ".layers." in name
    ]
    assert set(is_lstm_weight_unchanged) == {"freeze" in flags}
    assert child_weights["classification_heads.sentence_classification_head.layer_scores"].std() > 0.01
    assert run_cli_ok(f"classify {tmp_path}/checkpoint_last.pt", "I am not a baker.") == "negated\n"


def test_init_from_incompatible_architecture_is_an_error(text_data, get_language_model, tmp_path):
    with pytest.raises(InputError, match="is a notes_lstm_lm, which shares no layer.*--init-embeddings"):
        run_training(
            text_data, tmp_path, f"{TASK_FLAG} --arch notes_rnn_lm --init-from {get_language_model('notes_lstm_lm')}"
        )
