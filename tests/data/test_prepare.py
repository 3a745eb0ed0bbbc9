"""The output files and error messages of `prepare`."""

import pytest
import sentencepiece
from fairseq.data import Dictionary, data_utils
from support import parse_output_lines, read_pairs, run_cli, run_cli_expect_error, run_cli_ok, run_fairseq


@pytest.fixture
def prepare_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.fr").write_text("Un chat.\n\nUn chien.\n" + "mot " * 2000 + "\n")
    (tmp_path / "x.en").write_text("A cat.\nAlone.\nA dog.\nLong.\n")
    return "prepare translation -s fr -t en --train x --valid x --dest out/data"


def test_binary_files_match_fairseq_preprocess(translation_data, corpus, tmp_path):
    tokenizer = sentencepiece.SentencePieceProcessor(str(translation_data / "sentencepiece.model"))
    for language, lines in zip(("fr", "en"), zip(*read_pairs(corpus / "train.tsv"), strict=True), strict=True):
        pieces = tokenizer.encode(list(lines), out_type=str)
        (tmp_path / f"train.{language}").write_text("".join(" ".join(line) + "\n" for line in pieces))
    dictionary_flags = f"--srcdict {translation_data}/dict.fr.txt --tgtdict {translation_data}/dict.en.txt"
    run_fairseq(
        "preprocess", f"-s fr -t en --trainpref {tmp_path}/train {dictionary_flags} --destdir {tmp_path}/upstream"
    )
    for name in ("fr.bin", "fr.idx", "en.bin", "en.idx"):
        assert (translation_data / f"train.fr-en.{name}").read_bytes() == (
            tmp_path / f"upstream/train.fr-en.{name}"
        ).read_bytes()


def test_target_vocabulary_is_learned_from_target_side_only(two_vocabulary_translator, corpus):
    data_directory = two_vocabulary_translator.parent / "data"
    french_lines, english_lines = zip(*read_pairs(corpus / "test.tsv"), strict=True)
    for language, prefix, size, lines in (("fr", "", 450, french_lines), ("en", "target.", 400, english_lines)):
        tokenizer = sentencepiece.SentencePieceProcessor(str(data_directory / f"{prefix}sentencepiece.model"))
        dataset = data_utils.load_indexed_dataset(str(data_directory / f"test.fr-en.{language}"))
        assert [ids[:-1].tolist() for ids in dataset] == tokenizer.encode(list(lines))
        assert len(Dictionary.load(str(data_directory / f"dict.{language}.txt"))) == size
        assert ("é" in "".join(map(tokenizer.id_to_piece, range(size)))) == (language == "fr")
    generate_output = run_fairseq(
        "generate", f"{data_directory} --task notes_translation --path {two_vocabulary_translator}"
    )
    translations = run_cli_ok(f"translate {two_vocabulary_translator}", "\n".join(french_lines).encode()).splitlines()
    assert translations == parse_output_lines(generate_output, "D")
    assert len(set(translations) & set(english_lines)) > 10


def test_multilingual_prepare_rejects_target_vocab_size(prepare_command):
    command = prepare_command.replace("-s fr -t en", "--lang-pairs fr-en,en-fr")
    assert "several directions need one vocabulary" in run_cli_expect_error(f"{command} --target-vocab-size 300")


def test_dropped_lines_are_logged_and_test_split_is_unfiltered(prepare_command):
    status, output, log = run_cli(f"{prepare_command} --test x")
    assert (status, output) == (0, "")
    assert "train: dropped 1 with an empty side (the first: x.fr, line 2)" in log
    assert "train: dropped 1 with over 1023 tokens (the first: x.fr, line 4)" in log
    assert [len(data_utils.load_indexed_dataset(f"out/data/{split}.fr-en.en")) for split in ("train", "test")] == [2, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--valid short", "short.fr has 3 lines but short.en has 1"),
        ("--test absent", "absent is not a file, nor the prefix of absent.fr and absent.en"),
        ("--test half", "half.en does not exist"),
        ("--train half.fr", "half.fr, line 1: no tab"),
        ("--vocab-size 20", "cannot learn --vocab-size 20"),
        ("--target-vocab-size 20", "cannot learn --target-vocab-size 20"),
        ("--target-vocab-size 0", "--target-vocab-size must be from 1"),
        ("--target-vocab-size 300 --vocab-from x.fr", "remove --target-vocab-size"),
        ("--vocab-from x.fr", "x.fr is not a checkpoint"),
    ],
)
def test_invalid_input_reports_one_error_and_writes_nothing(prepare_command, tmp_path, flags, message):
    for name, text in {"short.fr": "a\nb\nc\n", "short.en": "a\n", "half.fr": "a\n"}.items():
        (tmp_path / name).write_text(text)
    paths_before = set(tmp_path.iterdir())
    assert message in run_cli_expect_error(f"{prepare_command} {flags}")
    assert set(tmp_path.iterdir()) == paths_before


def test_overwrite_is_required_and_replaces_only_prepared_directory(prepare_command, tmp_path):
    run_cli_ok(prepare_command)
    assert "--overwrite" in run_cli_expect_error(prepare_command)
    run_cli_expect_error(f"{prepare_command} --overwrite --valid absent")
    assert (tmp_path / "out/data/sentencepiece.model").exists()
    run_cli_ok(f"{prepare_command} --overwrite --tokenizer words")
    assert not (tmp_path / "out/data/sentencepiece.model").exists()
    assert "not an earlier output" in run_cli_expect_error(f"{prepare_command} --overwrite --dest .")


def test_word_vocabulary_retains_frequent_words_and_excludes_special_symbols(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("b a b </s> c\n\nb a <unk>\n")
    run_cli_ok(f"prepare text --train {path} --valid {path} --tokenizer words --vocab-size 7 --dest {tmp_path}/data")
    dictionary = Dictionary.load(str(tmp_path / "data/dict.txt"))
    lines = [dictionary.string(line) for line in data_utils.load_indexed_dataset(str(tmp_path / "data/train"))]
    assert lines == ["b a b <unk> <unk>", "b a <unk>"]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("valid", "variant, line 4: unknown label 'Yes'"),
        ("train", "variant, line 4: the label 'Yes' is a spelling variant of 'yes' on line 2"),
    ],
)
def test_label_variant_error_names_line(tmp_path, monkeypatch, split, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "consistent").write_text("text\tlabel\na\tyes\nb\tno\n")
    (tmp_path / "variant").write_text("text\tlabel\na\tyes\nb\tno\nc\tYes\n")
    command = (
        "prepare classification --train consistent --valid consistent --text-columns text --label-column label --dest d"
    )
    assert message in run_cli_expect_error(f"{command} --{split} variant")
