import re
import shutil

import pytest
import sacrebleu
from support import (
    SMALL_MODEL_FLAGS,
    TRANSLATION_FLAGS,
    parse_output_lines,
    parse_validation_metric,
    read_pairs,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.models.transformer import NotesTransformerModel

UPSTREAM_TRAINING_FLAGS = (
    f"--task translation --arch notes_transformer_tiny {SMALL_MODEL_FLAGS} --optimizer adam --lr 2e-3 --max-tokens 600"
)


def run_generate(data, checkpoint, flags=""):
    return run_fairseq("generate", f"{data} --task notes_translation --path {checkpoint} {flags}")


def parse_bleu(output):
    return float(re.findall(r"BLEU4? = ([\d.]+)", output)[-1])


@pytest.fixture(scope="module")
def translations(translation_data, translator):
    return parse_output_lines(run_generate(translation_data, translator), "D")


def test_translation_matches_across_interfaces(translation_data, corpus, translator, translations, tmp_path):
    sources, references = map(list, zip(*read_pairs(corpus / "test.tsv"), strict=True))
    assert sacrebleu.corpus_bleu(translations, [references]).score > 85
    checkpoint = shutil.copy(translator, tmp_path / "model.pt")  # without its data directory
    text = "\n".join(sources)
    interactive_output = run_fairseq("interactive", f"{tmp_path} --task notes_translation --path {checkpoint}", text)
    assert parse_output_lines(interactive_output, "D") == translations
    assert run_cli_ok(f"translate {checkpoint}", text).splitlines() == translations
    assert fairseq_plugin.load(checkpoint).translate(sources) == translations
    assert NotesTransformerModel.from_pretrained(str(tmp_path)).translate(sources) == translations


@pytest.mark.parametrize(
    "flags", ["--batch-size 1", "--batch-size 7 --left-pad-source"]
)  # the flag selects right padding
def test_translation_is_invariant_to_batch_size_and_padding_side(translation_data, translator, translations, flags):
    assert parse_output_lines(run_generate(translation_data, translator, flags), "D") == translations


def test_nbest_matches_upstream_task(translation_data, translator):
    upstream_output = run_fairseq("generate", f"{translation_data} --task translation --path {translator} --nbest 3")
    assert parse_output_lines(upstream_output, "H") == parse_output_lines(
        run_generate(translation_data, translator, "--nbest 3"), "H"
    )


def test_bleu_matches_sacrebleu_on_raw_references(corpus, translator, tmp_path):
    pairs = [(fr, en.replace("the ", "th’e ")) for fr, en in read_pairs(corpus / "valid.tsv")]
    (tmp_path / "raw").write_text("".join(f"{fr}\t{en}\n" for fr, en in pairs))
    split_flags = " ".join(f"--{split} {tmp_path}/raw" for split in ("train", "valid", "test"))
    run_cli_ok(f"prepare translation -s fr -t en {split_flags} --vocab-from {translator} --dest {tmp_path}/data")
    output = run_generate(tmp_path / "data", translator)
    expected = sacrebleu.corpus_bleu(parse_output_lines(output, "D"), [[en for _, en in pairs]]).score
    assert parse_bleu(output) == pytest.approx(expected, abs=0.006)
    assert "’" not in "".join(parse_output_lines(output, "T"))
    flags = f"{TRANSLATION_FLAGS} --finetune-from-model {translator} --lr 0 --max-update 1 --eval-bleu"
    assert parse_validation_metric(run_training(tmp_path / "data", tmp_path, flags), "bleu") == [
        pytest.approx(expected, abs=0.006)
    ]
    assert (
        fairseq_plugin.load(tmp_path / "checkpoint_best.pt").translate(pairs[0][0])
        == parse_output_lines(output, "D")[0]
    )


def test_fused_criterion_validation_loss_matches_upstream(translation_data, translator, tmp_path):
    flags = f"{TRANSLATION_FLAGS} --finetune-from-model {translator} --lr 0 --max-update 1"
    notes_output = run_training(translation_data, tmp_path / "a", flags)
    upstream_output = run_training(
        translation_data, tmp_path / "b", f"{flags} --criterion label_smoothed_cross_entropy"
    )
    validate_output = run_fairseq(
        "validate", f"{translation_data} --task notes_translation --path {translator} --log-format simple"
    )
    for metric in ("loss", "nll_loss"):
        assert (
            parse_validation_metric(notes_output, metric)
            == parse_validation_metric(upstream_output, metric)
            == parse_validation_metric(validate_output, metric)
            != []
        )


@pytest.mark.parametrize("criterion", ["cross_entropy", "label_smoothed_cross_entropy --label-smoothing 0.1"])
def test_upstream_task_trains_model_and_checkpoint_stores_tokenizer(translation_data, tmp_path, criterion):
    losses = parse_validation_metric(
        run_training(translation_data, tmp_path, f"{UPSTREAM_TRAINING_FLAGS} --criterion {criterion} --max-epoch 2"),
        "loss",
    )
    assert losses[1] < losses[0] < 7
    assert "▁" not in fairseq_plugin.load(tmp_path / "checkpoint_last.pt").translate("Il aime le chat.")


def test_fairseq_preprocess_directory_trains_and_translates(corpus, tmp_path):
    for language, lines in zip(("fr", "en"), zip(*read_pairs(corpus / "train.tsv"), strict=True), strict=True):
        (tmp_path / f"train.{language}").write_text("\n".join(lines) + "\n")
        (tmp_path / f"valid.{language}").write_text("\n".join(lines[:20]) + "\n")
    run_fairseq(
        "preprocess", f"-s fr -t en --trainpref {tmp_path}/train --validpref {tmp_path}/valid --destdir {tmp_path}/d"
    )
    log = run_training(
        tmp_path / "d",
        tmp_path,
        f"{TRANSLATION_FLAGS} --max-epoch 9 --max-tokens 400 --optimizer notes_muon --eval-bleu --validate-interval 9",
    )
    output = run_generate(tmp_path / "d", tmp_path / "checkpoint_last.pt", "--gen-subset valid")
    assert (
        parse_bleu(output) == pytest.approx(parse_validation_metric(log, "bleu")[-1], abs=0.01)
        and parse_bleu(output) > 20
    )
    assert fairseq_plugin.load(tmp_path / "checkpoint_last.pt").translate(
        parse_output_lines(output, "S")
    ) == parse_output_lines(output, "D")


@pytest.mark.parametrize(
    "flags",
    [
        "--sampling --sampling-topk 1 --beam 1",
        "--prefix-size 2",
        "--diverse-beam-groups 2 --beam 4",
        "--diversity-rate 0.1",
        "--print-alignment",
    ],
)
def test_upstream_search_flags_match_upstream_task(translation_data, translator, flags):
    upstream_output = run_fairseq(
        "generate", f"{translation_data} --task translation --path {translator} --batch-size 40 {flags}"
    )
    notes_output = run_generate(translation_data, translator, f"--batch-size 40 {flags}")
    assert len(parse_output_lines(notes_output, "H")) == 40
    assert parse_output_lines(notes_output, "H") == parse_output_lines(upstream_output, "H")
    assert parse_output_lines(notes_output, "A") == parse_output_lines(upstream_output, "A")
    assert all(parse_output_lines(notes_output, "A"))
    assert bool(parse_output_lines(notes_output, "A")) == ("alignment" in flags)


def test_score_reference_and_constraints(translation_data, corpus, translator):
    output = run_generate(translation_data, translator, "--score-reference")
    assert parse_output_lines(output, "D") == [english for _, english in read_pairs(corpus / "test.tsv")]
    flags = f"{translation_data} --task notes_translation --path {translator} --constraints"
    assert "garden" in parse_output_lines(run_fairseq("interactive", flags, "Il aime le chat.\tgarden\n"), "D")[0]


def test_shallow_fusion_with_upstream_language_model_matches_upstream_task(translation_data, translator, tmp_path):
    directory = shutil.copytree(translation_data, tmp_path / "data")
    shutil.copy(directory / "dict.en.txt", directory / "dict.txt")
    # The language model is trained on the source language, so that it visibly changes the translations.
    for name in ("train.bin", "train.idx", "valid.bin", "valid.idx"):
        shutil.copy(directory / name.replace(".", ".fr-en.fr."), directory / name)
    architecture_flags = "--arch lstm_lm --decoder-embed-dim 16 --decoder-hidden-size 16 --decoder-out-embed-dim 16"
    run_training(
        directory,
        tmp_path,
        f"--task language_modeling {architecture_flags} --optimizer adam --lr 0.05 --batch-size 2 --max-update 5",
    )
    flags = f"--lm-path {tmp_path}/checkpoint_last.pt --lm-weight 2 --max-len-b 8 --beam 2"
    upstream_output = run_fairseq("generate", f"{directory} --task translation --path {translator} {flags}")
    unfused_output = run_generate(directory, translator, "--max-len-b 8 --beam 2")
    assert (
        parse_output_lines(run_generate(directory, translator, flags), "H")
        == parse_output_lines(upstream_output, "H")
        != parse_output_lines(unfused_output, "H")
    )


@pytest.mark.parametrize("flags", ["", "--diverse-beam-groups 5", "--print-alignment soft"])
def test_interactive_preserves_blank_lines(translation_data, translator, flags):
    flags = f"{translation_data} --task notes_translation --path {translator} {flags}"
    assert parse_output_lines(run_fairseq("interactive", flags, "\nIl aime le chat.\n"), "D") == [
        "",
        "He likes the cat.",
    ]


def test_interactive_segments_long_lines_and_drops_none(translation_data, translator):
    sentences = ["Il aime le chat.", "Elle est contente."]
    lines = [" ".join(sentences), "", " ".join(sentences * 150), "le chat " * 700, sentences[0]]
    flags = f"{translation_data} --task notes_translation --path {translator} --buffer-size 5 --max-tokens 50"
    output = run_fairseq("interactive", f"{flags} --skip-invalid-size-inputs-valid-test", "\n".join(lines))
    assert parse_output_lines(output, "D") == fairseq_plugin.load(translator).translate(lines)
    assert parse_output_lines(output, "D")[2] == " ".join(["He likes the cat. She is happy."] * 150)


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_interactive_concatenates_sentence_alignments(translation_data, translator, kind):
    flags = f"{translation_data} --task notes_translation --path {translator} --print-alignment {kind}"
    output = run_fairseq("interactive", flags, "Il aime le chat.\nIl aime le chat. Il aime le chat.\n")
    single_alignment, double_alignment = (
        [entry.split("-") for entry in line.split()] for line in parse_output_lines(output, "A")
    )
    source_length, target_length = (len(parse_output_lines(output, tag)[0].split()) for tag in "SH")
    if kind == "hard":
        assert double_alignment == single_alignment + [
            [str(int(source_index) + source_length), str(int(target_index) + target_length)]
            for source_index, target_index in single_alignment
        ]
    else:
        rows = [[float(weight) for weight in weights.split(",")] for _, weights in double_alignment]
        assert [len(row) for row in rows] == [2 * source_length + 1] * 2 * target_length
        assert rows[target_length][source_length:] == pytest.approx(
            [float(weight) for weight in single_alignment[0][1].split(",")], abs=1e-4
        )


def test_generate_segments_line_over_position_limit_and_warns_on_truncation(translator, tmp_path):
    (tmp_path / "short").write_text("Il aime le chat.\tHe likes the cat.\n")
    (tmp_path / "long").write_text("Il aime le chat. " * 300 + "\t" + "He likes the cat. " * 300 + "\n")
    split_flags = f"--train {tmp_path}/short --valid {tmp_path}/short --test {tmp_path}/long"
    run_cli_ok(f"prepare translation -s fr -t en {split_flags} --vocab-from {translator} --dest {tmp_path}/data")
    assert parse_bleu(run_generate(tmp_path / "data", translator)) == 100
    assert "truncated at the maximum length of 2" in run_generate(
        tmp_path / "data", translator, "--gen-subset valid --max-len-b 2"
    )


def test_generate_with_different_vocabulary_or_direction_is_an_error(corpus, translation_data, translator, tmp_path):
    split_flags = " ".join(f"--{split} {corpus}/valid.tsv" for split in ("train", "valid", "test"))
    run_cli_ok(f"prepare translation -s fr -t en {split_flags} --dest {tmp_path}/data")
    with pytest.raises(InputError, match="vocabulary .* is not the checkpoint's"):
        run_generate(tmp_path / "data", translator)
    with pytest.raises(InputError, match="translates fr to en"):
        run_generate(translation_data, translator, "-s en -t fr")


def test_missing_restore_file_or_data_directory_is_an_error(translation_data, tmp_path):
    with pytest.raises(InputError, match="--restore-file typo.pt not found"):
        run_training(translation_data, tmp_path, f"{TRANSLATION_FLAGS} --restore-file typo.pt")
    with pytest.raises(InputError, match="is not a data directory"):
        run_training(tmp_path / "typo", tmp_path, TRANSLATION_FLAGS)
