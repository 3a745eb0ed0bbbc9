"""Multiple data directories, sharding, the BLEU tokenizer, AMP, EMA, and errors for unsupported flags."""

import re
import shutil

import pytest
import sacrebleu
import torch
from support import (
    SMALL_ENCODER_FLAGS,
    TRANSLATION_FLAGS,
    load_checkpoint_weights,
    parse_output_lines,
    parse_validation_metric,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

from fairseq_plugin import InputError

BERT_FLAGS = f"--arch notes_bert_small {SMALL_ENCODER_FLAGS}"
FLAGS_BY_DATA_FIXTURE = {
    "translation_data": TRANSLATION_FLAGS,
    "text_data": "--task notes_language_modeling --arch notes_nnlm --decoder-embed-dim 8 --decoder-hidden-size 8",
    "word_data": f"--task notes_masked_lm {BERT_FLAGS}",
    "classification_data": f"--task notes_classification {BERT_FLAGS}",
}


@pytest.mark.parametrize("data_fixture", FLAGS_BY_DATA_FIXTURE)
def test_training_reads_numbered_shards_and_second_data_directory(data_fixture, request, tmp_path):
    directory = request.getfixturevalue(data_fixture)
    doubled_directory = shutil.copytree(directory, tmp_path / "doubled")
    for path in [*doubled_directory.rglob("train*.bin"), *doubled_directory.rglob("train*.idx")]:
        shutil.copy(path, path.with_name(path.name.replace("train", "train1")))
    log = run_training(
        f"{directory}:{doubled_directory}",
        tmp_path,
        f"{FLAGS_BY_DATA_FIXTURE[data_fixture]} --batch-size 500 --required-batch-size-multiple 1 --max-epoch 2",
    )
    first_epoch_updates, total_updates = map(int, parse_validation_metric(log, "num_updates"))
    assert total_updates - first_epoch_updates in (2 * first_epoch_updates, 2 * first_epoch_updates - 1)


def test_data_directories_with_different_vocabularies_are_an_error(translation_data, corpus, tmp_path):
    run_cli_ok(
        f"prepare translation -s fr -t en --train {corpus}/valid.tsv --valid {corpus}/valid.tsv --dest {tmp_path}/b"
    )
    with pytest.raises(InputError, match=f"different vocabularies.*--vocab-from {translation_data}"):
        run_training(f"{translation_data}:{tmp_path}/b", tmp_path, f"{TRANSLATION_FLAGS} --max-epoch 2")


def test_generate_shards_partition_the_lines(translation_data, translator):
    flags = f"{translation_data} --task notes_translation --path {translator}"
    ids_by_shard = [
        re.findall(r"(?m)^D-(\d+)", run_fairseq("generate", f"{flags} --num-shards 3 --shard-id {shard_id}"))
        for shard_id in range(3)
    ]
    assert sorted(int(line_id) for shard_ids in ids_by_shard for line_id in shard_ids) == list(range(40))
    assert sorted(map(len, ids_by_shard)) == [13, 13, 14]


def test_bleu_tokenizer_follows_target_language(tmp_path):
    pairs = {
        "The dog runs.": "那只狗在海滩上跑步。",
        "The cat sleeps.": "那只猫在椅子上睡觉。",
        "Birds sing.": "鸟在树上唱歌。",
    }
    (tmp_path / "a").write_text("".join(f"{en}\t{zh}\n" for en, zh in pairs.items()) * 8)
    run_cli_ok(
        f"prepare translation -s en -t zho_Hans --train {tmp_path}/a --valid {tmp_path}/a "
        f"--test {tmp_path}/a --keep-all --dest {tmp_path}/d"
    )
    flags = (
        f"{TRANSLATION_FLAGS} --both-ways-epochs 0 --max-epoch 40 --validate-interval 40 --save-interval 40 --eval-bleu"
    )
    assert parse_validation_metric(run_training(tmp_path / "d", tmp_path, flags), "bleu") == [100]
    generate_flags = f"{tmp_path}/d --task notes_translation --path {tmp_path}/checkpoint_best.pt"
    assert "BLEU = 100.00" in run_fairseq("generate", generate_flags)
    assert "BLEU = 0.00" in run_fairseq("generate", f"{generate_flags} --sacrebleu-tokenizer 13a")
    assert "BLEU = 100.00" in run_fairseq("generate", f"{generate_flags} --scoring sacrebleu --sacrebleu-tokenizer zh")
    assert parse_validation_metric(
        run_training(tmp_path / "d", tmp_path, f"{flags} --max-epoch 80 --sacrebleu-tokenizer 13a"), "bleu"
    ) == [0]
    truncated_output = run_fairseq("generate", f"{generate_flags} --max-len-b 1")
    expected = sacrebleu.corpus_bleu(
        parse_output_lines(truncated_output, "D"), [list(pairs.values()) * 8], tokenize="zh"
    )
    assert expected.format() in truncated_output


def test_amp_recovers_from_gradient_overflow(translation_data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda **_: torch.amp.GradScaler("cpu", init_scale=2.0**124))
    flags = f"{TRANSLATION_FLAGS} --cpu --max-tokens 300 --max-update 12 --validate-interval-updates 6 --precision fp32"
    log = run_training(translation_data, tmp_path / "amp", f"{flags} --amp --amp-batch-retries 30")
    assert "overflow detected" in log
    assert parse_validation_metric(log, "loss") == pytest.approx(
        parse_validation_metric(run_training(translation_data, tmp_path, flags), "loss"), abs=0.02
    )


def test_fp32_ema_is_stored_and_resumed(translation_data, tmp_path):
    for update_count in (2, 4):
        run_training(
            translation_data,
            tmp_path,
            f"{TRANSLATION_FLAGS} --store-ema --ema-fp32 --ema-decay 0 --max-update {update_count}",
        )
    ema_weights = torch.load(tmp_path / "checkpoint_last.pt", weights_only=True)["extra_state"]["ema_fp32_params"]
    torch.testing.assert_close(ema_weights, load_checkpoint_weights(tmp_path / "checkpoint_last.pt"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--lr 1e30", "training diverged.*--lr 1e\\+30"), ("--best-checkpoint-metric f1", "reports no f1")],
)
def test_divergence_and_unknown_metric_are_input_errors(translation_data, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_training(translation_data, tmp_path, f"{TRANSLATION_FLAGS} --max-update 9 {flags}")


@pytest.mark.parametrize(
    "flag",
    ["--replace-unk", "--constraints", "--beam 100000", "--lenpen nan", "--shard-id 2", "--sacrebleu-tokenizer x"],
)
def test_generate_error_names_the_unsupported_flag(translation_data, translator, flag):
    with pytest.raises(InputError, match=flag.split()[0]):
        run_fairseq("generate", f"{translation_data} --task notes_translation --path {translator} {flag}")


def test_oversized_beam_top_and_vocab_size_are_errors(translator, get_language_model, corpus, tmp_path):
    assert "--beam must be" in run_cli_expect_error(f"translate {translator} --beam 100000", "a")
    assert "--top must be" in run_cli_expect_error(f"next-word {get_language_model('notes_ngram')} --top 1000000", "a")
    path_flags = f"--train {corpus}/valid.tsv --valid {corpus}/valid.tsv --dest {tmp_path}/d"
    assert "--vocab-size must be" in run_cli_expect_error(f"prepare text {path_flags} --vocab-size 10000000000")
