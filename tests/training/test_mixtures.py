"""Multilingual training, and weighted sampling from several corpora."""

import random
import re
from collections import Counter, defaultdict

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils
from support import (
    SMALL_MODEL_FLAGS,
    TRANSLATION_FLAGS,
    parse_output_lines,
    parse_validation_metric,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin.tasks.base import NotesTask
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD

NUMBER_WORDS = {
    "en": "one two three four five six".split(),
    "fr": "un deux trois quatre cinq sixe".split(),
    "de": "eins zwei drei vier fünf sechs".split(),
}
DIRECTIONS = "fr-en", "en-fr", "en-de"


def generate_rows(row_count, languages, seed):
    """Returns distinct sequences of number words, each in all of `languages`."""
    rng = random.Random(seed)
    sequences = dict.fromkeys(tuple(rng.choices(range(6), k=rng.randint(4, 6))) for _ in range(2 * row_count))
    return [
        [" ".join(NUMBER_WORDS[language][number] for number in sequence) for language in languages]
        for sequence in list(sequences)[:row_count]
    ]


def write_tsv(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def multilingual_data(tmp_path_factory, prepare_once):
    """One table names its languages in its file name, and the other in its header."""
    directory = tmp_path_factory.mktemp("directions")
    french_path = write_tsv(directory / "big.en-fr.tsv", generate_rows(900, ("en", "fr"), 1))
    german_path = write_tsv(directory / "small.tsv", [("German", "English"), *generate_rows(400, ("de", "en"), 2)])
    flags = f"--lang-pairs {','.join(DIRECTIONS)} --train {french_path} {german_path} --tokenizer words"
    return prepare_once("multilingual-data", f"translation {flags}")


@pytest.fixture(scope="module")
def multilingual_checkpoint(multilingual_data, build_once):
    def train_model(directory):
        flags = "--max-epoch 9 --max-tokens 400 --eval-bleu --dropout 0 --optimizer notes_muon"
        flags += " --validate-interval 9 --save-interval 9"
        output = run_training(multilingual_data, directory, f"{TRANSLATION_FLAGS} {flags}")
        (directory / "output.txt").write_text(output, "utf-8")

    return build_once("multilingual", train_model) / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def multilingual_output(multilingual_checkpoint):
    return multilingual_checkpoint.with_name("output.txt").read_text("utf-8")


@pytest.fixture
def record_training_examples(monkeypatch, minimal_flags, tmp_path):
    """Gives a function that trains, and returns the source text and direction of each example, by epoch."""
    examples_by_epoch = defaultdict(list)
    original_step = NotesTask.train_step

    def record_and_step(task, sample, *args, **kwargs):
        texts = [task.src_dict.string(row[row != PAD]) for row in sample["net_input"]["src_tokens"]]
        examples_by_epoch[task.train_iterator.epoch] += zip(texts, sample["net_input"]["directions"], strict=True)
        return original_step(task, sample, *args, **kwargs)

    def train_model(data, flags):
        run_training(data, tmp_path, f"{minimal_flags} --max-tokens 4000 --disable-validation --no-save {flags}")
        return dict(examples_by_epoch)

    monkeypatch.setattr(NotesTask, "train_step", record_and_step)
    return train_model


def test_corpus_sampling_follows_weights_without_replacement(tmp_path, record_training_examples):
    large_path, small_path = (
        write_tsv(tmp_path / f"{size}.tsv", [(f"{size} a{index}", f"b{index}") for index in range(size)])
        for size in (360, 40)
    )
    flags = f"--train {large_path} {small_path} --weights 1 3 --valid {small_path} --columns 1,2 --tokenizer words"
    run_cli_ok(f"prepare translation -s fr -t en {flags} --dest {tmp_path}/data")
    examples_by_epoch = record_training_examples(tmp_path / "data", "--max-epoch 4")
    assert Counter(text.split()[0] for text, _ in examples_by_epoch[3]) == {"360": 100, "40": 300}
    text_counts = Counter(text for epoch in (2, 3, 4) for text, _ in examples_by_epoch[epoch])
    assert {count for text, count in text_counts.items() if text.startswith("360")} <= {1, 2}
    assert len({text for examples in examples_by_epoch.values() for text, _ in examples}) == 400


@pytest.mark.parametrize("temperature", [1, 2])
def test_pair_temperature_upsamples_small_directions(multilingual_data, record_training_examples, temperature):
    examples = record_training_examples(multilingual_data, f"--max-epoch 2 --pair-temperature {temperature}")[2]
    direction_counts = Counter(direction for _, direction in examples)
    expected_ratio = (380 / 855) ** (1 / temperature)
    assert len(direction_counts) == 3
    assert direction_counts["en", "de"] / direction_counts["en", "fr"] == pytest.approx(expected_ratio, rel=0.02)
    assert all(set(text.split()) <= set(NUMBER_WORDS[source_lang]) for text, (source_lang, _) in examples)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_interface_translates_in_requested_direction(
    multilingual_checkpoint, multilingual_output, multilingual_data, direction
):
    source_lang, target_lang = direction.split("-")
    stored_pair = "fr-en" if direction == "en-fr" else direction
    lines = (multilingual_data / f"raw/valid.{stored_pair}.{source_lang}").read_text().splitlines()
    references = (multilingual_data / f"raw/valid.{stored_pair}.{target_lang}").read_text().splitlines()
    model = fairseq_plugin.load(multilingual_checkpoint)
    translations = model.translate(lines, source_lang=source_lang, target_lang=target_lang, as_is=True)
    assert {word for translation in translations for word in translation.split()} <= set(NUMBER_WORDS[target_lang])
    bleu = sacrebleu.corpus_bleu(translations, [references]).score
    assert bleu > 50
    assert parse_validation_metric(multilingual_output, f"{direction}:bleu") == [pytest.approx(bleu, abs=0.01)]

    model_flags = f"{multilingual_checkpoint} -s {source_lang} -t {target_lang}"
    fairseq_flags = f"--task notes_translation --path {model_flags}"
    stdin = "\n".join(lines)
    generate_output = run_fairseq("generate", f"{multilingual_data} {fairseq_flags} --gen-subset valid")
    assert parse_output_lines(generate_output, "D") == translations
    assert f"BLEU = {bleu:.2f}" in generate_output
    assert parse_output_lines(run_fairseq("interactive", f". {fairseq_flags} --as-is", stdin), "D") == translations
    assert run_cli_ok(f"translate {model_flags} --as-is", stdin).splitlines() == translations


def test_partial_direction_is_resolved_and_untrained_direction_is_rejected(multilingual_checkpoint):
    model = fairseq_plugin.load(multilingual_checkpoint)
    assert model.resolve_direction() == ["fr", "en"]
    assert model.resolve_direction(None, "fra") == ["en", "fr"]
    assert model.resolve_direction(None, "de") == ["en", "de"]
    with pytest.raises(InputError, match="choose --target-lang from fr, de"):
        model.resolve_direction("en")
    assert "fr-en, en-fr, en-de" in run_cli_expect_error(f"translate {multilingual_checkpoint} -s fr -t de", "un")


def test_per_direction_loss_matches_single_direction_validation(
    multilingual_checkpoint, multilingual_output, multilingual_data, tmp_path
):
    flags = f"{TRANSLATION_FLAGS} --finetune-from-model {multilingual_checkpoint} -s en -t de --max-update 1 --lr 1e-12"
    losses = parse_validation_metric(run_training(multilingual_data, tmp_path, flags), "loss")
    assert losses == pytest.approx(parse_validation_metric(multilingual_output, "en-de:loss"), abs=0.002)


@pytest.mark.parametrize(
    "flags",
    [
        "--arch notes_lstm --encoder-embed-dim 16 --encoder-hidden-size 16",
        f"--arch notes_transformer_tiny {SMALL_MODEL_FLAGS}",
    ],
    ids=["lstm", "transformer"],
)
def test_mixed_direction_batch_loss_equals_sum_of_row_losses(multilingual_data, tmp_path, flags):
    run_training(multilingual_data, tmp_path, f"--task notes_translation {flags} --max-update 2")
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(tmp_path / "checkpoint_last.pt")])
    model.eval()
    task.load_dataset("valid")
    dataset = task.dataset("valid")

    @torch.no_grad()
    def compute_losses(indices):
        """Returns the loss from the logits, and the model's fused loss."""
        batch = dataset.collater([dataset[index] for index in indices])
        logits = model(**batch["net_input"])[0].flatten(0, 1)
        reference_loss = F.cross_entropy(logits, batch["target"].flatten(), ignore_index=PAD, reduction="sum")
        return float(reference_loss), float(model(**batch["net_input"], target=batch["target"]).nll)

    indices = range(0, len(dataset), 11)
    expected_loss = sum(compute_losses([index])[0] for index in indices)
    assert compute_losses(indices) == pytest.approx((expected_loss, expected_loss), rel=1e-5)


def test_mixture_resume_is_bit_exact(multilingual_data, minimal_flags, assert_resume_is_bit_exact):
    flags = f"{minimal_flags} --max-tokens 3000 --max-update 14 --save-interval-updates 8 --disable-validation --cpu"
    assert_resume_is_bit_exact(multilingual_data, flags, "checkpoint_2_8.pt")


def test_fine_tuning_adds_reverse_direction(translator, corpus, tmp_path):
    flags = f"--lang-pairs fr-en,en-fr --train {corpus}/valid.tsv --vocab-from {translator}"
    run_cli_ok(f"prepare translation {flags} --dest {tmp_path}/data")
    run_training(tmp_path / "data", tmp_path, f"{TRANSLATION_FLAGS} --init-from {translator} --max-update 1")
    model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt")
    assert model.resolve_direction(target_lang="fr") == ["en", "fr"]
    assert model.vocabularies.source.symbols[-2:] == ["__en__", "__fr__"]
    assert model.translate("Il aime le chat.") == "He likes the cat."


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lang-pairs fr-en,de-en --train plain.tsv", "plain.tsv: cannot determine which of --lang-pairs"),
        ("--lang-pairs fr-en,de-en --train x.fr-en.tsv", "no corpus of --train contains both de and en"),
        ("--lang-pairs fr-en,de-en --train absent", "absent is not a file"),
        ("--lang-pairs pt-BR-en --train plain.tsv", "'pt-BR-en' is not one"),
        ("-s fr --train plain.tsv", "give --source-lang and --target-lang"),
        ("-s fr -t en --train plain.tsv --weights 1 2", "one number for each of the 1 corpora"),
        ("-s fr -t en --train plain.tsv plain.tsv --weights 1 0", "--weights must be above 0"),
    ],
)
def test_prepare_rejects_invalid_mixture(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in ("plain.tsv", "x.fr-en.tsv"):
        write_tsv(tmp_path / name, generate_rows(30, ("fr", "en"), 0))
    assert message in run_cli_expect_error(f"prepare translation {flags} --dest data")


def test_overwrite_removes_all_mixture_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for direction in ("fr-en", "de-en", "en-fr"):
        write_tsv(tmp_path / f"{direction}.tsv", generate_rows(30, direction.split("-"), 0))
    mixture_flags = "--lang-pairs fr-en,de-en --train fr-en.tsv de-en.tsv en-fr.tsv --weights 1 1 1"
    run_cli_ok(f"prepare translation {mixture_flags} --dest data")
    run_cli_ok("prepare translation -s fr -t en --train fr-en.tsv --dest data --overwrite")
    assert not [path for path in (tmp_path / "data").rglob("*") if re.search(r"\bde\b|train1|fr-en\.\w+$", path.name)]
