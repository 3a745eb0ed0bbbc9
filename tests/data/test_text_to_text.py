"""`prepare text-to-text`, and fine-tuning an imported encoder-decoder on its output."""

import json

import pytest
import transformers
from huggingface_translators import save_random_translator
from support import (
    TRANSLATION_FLAGS,
    parse_output_lines,
    read_pairs,
    run_cli,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin.checkpoint.files import read_checkpoint
from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.data.data_directory import read_sentence_sizes
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids
from fairseq_plugin.search.generation_options import DEFAULT_MAX_NEW_TOKENS
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.text.language_tokens import add_directions
from fairseq_plugin.text.languages import TEXT_TO_TEXT
from fairseq_plugin.text.tokenizers import Tokenizer
from fairseq_plugin.training.translation_defaults import get_default_both_ways_epochs
from fairseq_plugin.utils.symbols import EOS

ROWS = [
    ("She go to school. He stay home.", "She goes to school. He stays home."),
    ("This sentence is correct.", "This sentence is correct."),
    ("This sentence is correct.", "This sentence is correct."),
    ("The council met on Monday and argued for hours. " * 5 + "Nothing was decided.", "No decision."),
]


def write_table(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def count_rows(data_directory, split):
    return len(read_sentence_sizes(data_directory / f"{split}.input-output.input.idx"))


@pytest.mark.parametrize(
    ("header", "flags", "is_reversed"),
    [
        ((), "", False),
        (("review", "title"), "", False),
        (("review", "title"), "--columns 1,2", False),
        (("Summary", "Article"), "", True),
        (("output", "input"), "", True),
        (("b", "a"), "--columns a,b", True),
    ],
)
def test_text_to_text_keeps_every_row_and_skips_the_header(tmp_path, header, flags, is_reversed):
    rows = [row[::-1] if is_reversed else row for row in ROWS]
    table = write_table(tmp_path / "a.tsv", [header, *rows] if header else rows)
    run_cli_ok(f"prepare text-to-text --train {table} --valid {table} --dest {tmp_path}/data {flags}")
    assert count_rows(tmp_path / "data", "train") == len(ROWS)
    assert (tmp_path / "data/raw/valid.input").read_text().splitlines() == [text for text, _ in ROWS]


def test_text_to_text_holds_out_by_input_and_never_reverses(tmp_path):
    records = ({"question": f"Is {number} even?", "answer": "no" if number % 2 else "yes"} for number in range(100))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    run_cli_ok(f"prepare text-to-text --train {tmp_path}/a.jsonl --dest {tmp_path}/data")
    assert (count_rows(tmp_path / "data", "train"), count_rows(tmp_path / "data", "valid")) == (95, 5)
    flags = {"arch": "notes_transformer_tiny", "max_epoch": 40, "data": str(tmp_path / "data")}
    assert get_default_both_ways_epochs(flags) == 0


@pytest.mark.parametrize(("family", "prefix_length"), [("t5", 0), ("nllb", 0), ("bart", 1)])
def test_text_to_text_checkpoint_generates_and_evaluates_whole_lines(corpus, tmp_path, family, prefix_length):
    parent = save_random_translator(family, tmp_path, read_pairs(corpus / "train.tsv")[:500]).model
    parent.generation_config.update(min_length=40, max_length=60, no_repeat_ngram_size=1)  # a summarizer's
    parent.generation_config.save_pretrained(tmp_path / "model")
    run_cli_ok(f"import {tmp_path}/model --output {tmp_path}/parent.pt")
    table = write_table(tmp_path / "a.tsv", [("incorrect", "corrected"), *ROWS[:3]])
    run_cli_ok(
        f"prepare text-to-text --train {table} --valid {table} --vocab-from {tmp_path}/parent.pt --dest {tmp_path}/d"
    )
    flags = f"--task notes_translation --arch notes_transformer --init-from {tmp_path}/parent.pt --precision fp32"
    run_training(
        tmp_path / "d",
        tmp_path,
        f"{flags} --dropout 0 --lr 0.02 --max-update 60 --validate-interval 100 --save-interval 100 --cpu",
    )

    checkpoint = tmp_path / "checkpoint_last.pt"
    model = fairseq_plugin.load(checkpoint, backend="eager")
    special_ids = build_special_token_ids(read_checkpoint(checkpoint).metadata.inference_config, model.vocabularies)
    assert len(special_ids.source_prefix) == prefix_length and list(special_ids.source_suffix) == [EOS]
    inputs, outputs = map(list, zip(*ROWS[:3], strict=True))
    assert model.generate(inputs) == model.translate(inputs) == outputs
    status, output, errors = run_cli(f"evaluate {checkpoint} --test {table} --json --backend eager")
    assert status == 0, errors
    assert (json.loads(output)["chrf"], json.loads(output)["lines"]) == (100, 3)

    export_command = f"export {checkpoint} --format huggingface --output {tmp_path}/export"
    if family == "nllb":
        assert "without language tokens" in run_cli_expect_error(export_command)
        return
    run_cli_ok(export_command)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    exported_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    output_ids = exported_model.generate(**tokenizer(inputs, padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(output_ids, skip_special_tokens=True) == outputs


def test_truncate_source_cuts_inputs_at_the_position_limit_of_the_model(corpus, tmp_path):
    save_random_translator("bart", tmp_path, read_pairs(corpus / "train.tsv")[:500])
    run_cli_ok(f"import {tmp_path}/model --output {tmp_path}/parent.pt")
    table = write_table(tmp_path / "a.tsv", [*ROWS[:2], ("He likes the cat. " * 400, "A cat.")])
    splits = f"--train {table} --valid {table} --test {table}"
    run_cli_ok(f"prepare text-to-text {splits} --vocab-from {tmp_path}/parent.pt --dest {tmp_path}/d")
    assert count_rows(tmp_path / "d", "train") == 3

    flags = f"--task notes_translation --arch notes_transformer --init-from {tmp_path}/parent.pt --max-epoch 1"
    with pytest.raises(fairseq_plugin.InputError, match="1 of the 3 inputs .* pass --truncate-source"):
        run_training(tmp_path / "d", tmp_path, flags)
    output = run_training(tmp_path / "d", tmp_path, f"{flags} --truncate-source --log-format json")
    assert '"train_bsz": "3"' in output

    checkpoint = tmp_path / "checkpoint_last.pt"
    flags = f"--task notes_translation --path {checkpoint} --backend eager --beam 1 --max-len-a 0 --max-len-b 2"
    output = run_fairseq("generate", f"{tmp_path}/d {flags} --truncate-source")
    model = fairseq_plugin.load(checkpoint, backend="eager")
    long_ids = model.vocabularies.source.encode(["He likes the cat. " * 400])[0]
    truncated_ids = long_ids[: model.network.encoder.config.max_positions - 2]  # <s> and </s> take two positions
    expected_sources = [ROWS[0][0], ROWS[1][0], model.vocabularies.source.decode(truncated_ids)]
    assert [source.strip() for source in parse_output_lines(output, "S")] == list(map(str.strip, expected_sources))


def test_text_to_text_allows_a_long_output_for_a_short_input():
    config = add_directions(InferenceConfig(), [TEXT_TO_TEXT], Tokenizer())
    options = SearchOptions(**config.generation_defaults)
    assert options.max_len_a + options.max_len_b >= DEFAULT_MAX_NEW_TOKENS


def test_overlong_validation_pair_is_an_error_before_training(tmp_path):
    table = write_table(tmp_path / "a.tsv", [("input", "output"), ("a b", "b a"), ("a", "b " * 40)])
    run_cli_ok(f"prepare text-to-text --train {table} --valid {table} --tokenizer words --dest {tmp_path}/d")
    flags = f"{TRANSLATION_FLAGS} --max-epoch 1 --max-target-positions 32"
    with pytest.raises(fairseq_plugin.InputError, match="pair 2 of the valid split exceeds"):
        run_training(tmp_path / "d", tmp_path, flags)
    run_training(tmp_path / "d", tmp_path, f"{flags} --skip-invalid-size-inputs-valid-test")
    assert (tmp_path / "checkpoint_best.pt").exists()


def test_translation_without_languages_names_text_to_text(tmp_path):
    table = write_table(tmp_path / "a.tsv", ROWS)
    assert "prepare text-to-text" in run_cli_expect_error(f"prepare translation --train {table} --dest {tmp_path}/data")
