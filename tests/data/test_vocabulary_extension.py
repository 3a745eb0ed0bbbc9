"""`prepare --vocab-from` with characters that the parent lacks, through training, evaluation and both exports."""

import functools
import random
from collections import Counter
from itertools import islice, pairwise

import ctranslate2
import pytest
import torch
import transformers
from huggingface_translators import save_random_translator, train_sentencepiece
from support import (
    load_checkpoint_weights,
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
from fairseq_plugin.data.data_directory import read_vocabularies
from fairseq_plugin.models.vocabulary_extension import extend_rows
from fairseq_plugin.pipelines.translation.full_width import FullWidthRestorer
from fairseq_plugin.text.extension.merges import iter_merges
from fairseq_plugin.text.language_tokens import get_language_symbols
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.symbols import UNK

TRAINING_FLAGS = "--task notes_translation --arch notes_transformer --precision fp32 --cpu --max-update 3 --lr 0.01"
NEW_PAIRS = [
    (f"{source_subject} {source_verb} à Łódź.", f"{target_subject}{target_verb}。 Привет мир")
    for source_subject, target_subject in [("Le chat", "小猫"), ("Le chien", "小狗"), ("Elle", "她"), ("Il", "他")]
    for source_verb, target_verb in [("dort", "在睡觉"), ("mange", "在吃饭"), ("chante", "在唱歌")]
]
NEW_SOURCES, NEW_TARGETS = map(list, zip(*NEW_PAIRS, strict=True))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "pairs.tsv"
    path.write_text("".join(f"{source}\t{target}\n" for source, target in NEW_PAIRS), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def covered_pairs(corpus):
    return read_pairs(corpus / "train.tsv")[:500]


@pytest.fixture(scope="module")
def import_parent(tmp_path_factory, covered_pairs):
    @functools.cache
    def import_family(family):
        directory = tmp_path_factory.mktemp("parent")
        save_random_translator(family.removesuffix("-spiece"), directory, covered_pairs)
        if family == "t5-spiece":
            texts = [text for pair in covered_pairs for text in pair] + ["translate French to English: German:"] * 50
            special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
            train_sentencepiece(directory / "model/spiece.model", texts, **special_ids)
            (directory / "model/tokenizer.json").unlink()
            (directory / "model/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 2}')
        run_cli_ok(f"import {directory}/model --output {directory}/parent.pt")
        return directory / "parent.pt"

    return import_family


def prepare_pairs(table, parent, output_directory, flags="", target_language="zh"):
    """Returns the log."""
    status, _, log = run_cli(
        f"prepare translation -s fr -t {target_language} --train {table} --valid {table} --test {table} "
        f"--skip-language-check --vocab-from {parent} --dest {output_directory} {flags}"
    )
    assert status == 0, log
    return log


def read_checkpoint_vocabularies(path):
    return Vocabularies.from_state(read_checkpoint(path).metadata.vocabularies)


def assert_extends(vocabulary, parent_vocabulary, covered_lines, new_lines):
    assert vocabulary.symbols[: len(parent_vocabulary)] == parent_vocabulary.symbols
    assert len(set(vocabulary.symbols)) == len(vocabulary)
    assert vocabulary.encode(covered_lines) == parent_vocabulary.encode(covered_lines)
    assert not any(UNK in ids for ids in vocabulary.encode(new_lines))


def test_merges_equal_those_of_naive_bpe():
    generator = random.Random(1)
    word_counts = Counter(tuple(generator.choices("abXY", k=generator.randint(1, 6))) for _ in range(300))
    words, expected = {" ".join(word): count for word, count in word_counts.items()}, []
    for _ in range(30):
        counts = Counter()
        for word, count in words.items():
            for pair in pairwise(word.split()):
                counts[pair] += count * (not "".join(pair).islower())
        left, right = min(counts, key=lambda pair: (-counts[pair], pair))
        expected.append((left, right))
        padded_words = {f" {word.replace(' ', '  ')} ": count for word, count in words.items()}
        words = {
            " ".join(word.replace(f" {left}  {right} ", f" {left}{right} ").split()): count
            for word, count in padded_words.items()
        }
    assert list(islice(iter_merges(word_counts, {"X", "Y"}), 30)) == expected


@pytest.mark.parametrize("family", ["t5", "t5-spiece", "marian", "marian-separate-vocabs", "m2m-100", "nllb"])
def test_extended_translator_trains_new_rows_and_exports(import_parent, table, covered_pairs, tmp_path, family):
    parent = import_parent(family)
    target_language = "qaa" if family in ("m2m-100", "nllb") else "zh"  # qaa also adds a language token
    log = prepare_pairs(table, parent, tmp_path / "data", "--extra-vocab-size 12", target_language)
    assert "characters to the vocabulary" in log and "猫" in log
    vocabularies, parent_vocabularies = read_vocabularies(tmp_path / "data"), read_checkpoint_vocabularies(parent)
    covered_sources, covered_targets = map(list, zip(*covered_pairs, strict=True))
    assert_extends(vocabularies.source, parent_vocabularies.source, covered_sources, NEW_SOURCES)
    assert_extends(vocabularies.target, parent_vocabularies.target, covered_targets, NEW_TARGETS)
    target_ids = vocabularies.target.encode(NEW_TARGETS)
    assert list(map(vocabularies.target.decode, target_ids)) == NEW_TARGETS
    assert len(target_ids[0]) < len(NEW_TARGETS[0])  # subwords are in use

    freezing_flag = "--lora-rank 2" if family == "marian" else "--freeze-embeddings"
    flags = f"{TRAINING_FLAGS} --init-from {parent} {freezing_flag} --weight-decay 0.5"
    run_training(tmp_path / "data", tmp_path, flags)
    checkpoint = tmp_path / "checkpoint_last.pt"
    key = "decoder.embed_tokens.weight"
    embeddings, parent_embeddings = load_checkpoint_weights(checkpoint)[key], load_checkpoint_weights(parent)[key]
    assert torch.equal(embeddings[: len(parent_embeddings)], parent_embeddings)
    initial_embeddings = extend_rows(parent_embeddings, vocabularies.target)
    new_id = max(target_ids[0])
    assert not torch.equal(embeddings[new_id], initial_embeddings[new_id])

    expected = fairseq_plugin.load(checkpoint, backend="eager").score(NEW_PAIRS[0])
    run_cli_ok(f"export {checkpoint} --format huggingface --output {tmp_path}/export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    exported_ids = tokenizer(text_target=NEW_TARGETS + covered_targets, add_special_tokens=False).input_ids
    pieces = vocabularies.target.tokenizer.tokenize(NEW_TARGETS + covered_targets)
    assert list(map(tokenizer.convert_ids_to_tokens, exported_ids)) == pieces
    exported_embeddings = model.get_decoder().embed_tokens.weight
    scale = model.config.d_model**0.5 if "t5" in family else 1
    torch.testing.assert_close(exported_embeddings[exported_ids[0]], scale * embeddings[target_ids[0]])
    if target_language == "qaa":
        for token in ("__fr__", "__qaa__") if family == "m2m-100" else ("fra_Latn", "qaa"):
            row = exported_embeddings[tokenizer.convert_tokens_to_ids(token)]
            assert torch.equal(row, embeddings[vocabularies.target.ids[token]])
    elif "marian" in family:
        run_cli_ok(f"export {checkpoint} --format ctranslate2 --output {tmp_path}/ct2")
        source_pieces = [*tokenizer.tokenize(NEW_SOURCES[0]), "</s>"]
        (result,) = ctranslate2.Translator(str(tmp_path / "ct2")).score_batch([source_pieces], pieces[:1])
        assert result.tokens == [*pieces[0], "</s>"]
        assert sum(result.log_probs) / len(result.log_probs) == pytest.approx(expected, abs=0.05)


def test_first_update_moves_new_rows_15_times_as_far_whether_or_not_old_rows_are_frozen(import_parent, table, tmp_path):
    """Adam's first update changes each weight by the learning rate."""
    parent = import_parent("t5")
    prepare_pairs(table, parent, tmp_path / "data")
    key = "decoder.embed_tokens.weight"
    parent_embeddings = load_checkpoint_weights(parent)[key]
    initial_embeddings = extend_rows(parent_embeddings, read_vocabularies(tmp_path / "data").target)
    flags = f"{TRAINING_FLAGS} --init-from {parent} --max-update 1 --lr-scheduler fixed --weight-decay 0 --clip-norm 0"
    changes = []
    for name, freezing_flag in (("full", ""), ("frozen", "--freeze-embeddings")):
        run_training(tmp_path / "data", tmp_path / name, f"{flags} {freezing_flag}")
        change = load_checkpoint_weights(tmp_path / name / "checkpoint_last.pt")[key] - initial_embeddings
        changes.append(change.tensor_split([len(parent_embeddings)]))
    (old_rows, new_rows), (frozen_old_rows, frozen_new_rows) = changes
    assert [old_rows.abs().max(), new_rows.abs().max()] == pytest.approx([0.01, 0.15], rel=1e-3)
    assert not frozen_old_rows.any()
    torch.testing.assert_close(frozen_new_rows, new_rows, atol=1e-3, rtol=0)


def test_extended_data_evaluates_the_parent(import_parent, covered_pairs, tmp_path):
    parent = import_parent("t5")
    table = tmp_path / "pairs.tsv"
    pairs = [*covered_pairs[:8], ("Le ☃ dort.", "The ☃ sleeps.")]
    table.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    hypotheses = []
    for name, flags in (("extended", ""), ("unchanged", "--no-extend-vocab")):
        prepare_pairs(table, parent, tmp_path / name, flags, "en")
        arguments = f"{tmp_path / name} --task notes_translation --path {parent} --backend eager --max-len-b 5"
        hypotheses.append(parse_output_lines(run_fairseq("generate", arguments), "H"))
    assert "☃" in read_vocabularies(tmp_path / "extended").source.ids
    assert "☃" not in read_vocabularies(tmp_path / "unchanged").source.ids
    assert hypotheses[0] == hypotheses[1]


def test_unknown_token_is_restored_as_an_added_letter(import_parent, tmp_path):
    parent = import_parent("t5")
    table = tmp_path / "pairs.tsv"
    table.write_text("Le cœur.\tLe cœur bat.\n", encoding="utf-8")
    prepare_pairs(table, parent, tmp_path / "data", target_language="en")
    run_training(tmp_path / "data", tmp_path, f"{TRAINING_FLAGS} --init-from {parent}")
    pipeline = fairseq_plugin.load(tmp_path / "checkpoint_last.pt", backend="eager").pipeline
    vocabulary = pipeline.target_vocabulary
    ids = [UNK if token_id == vocabulary.ids["œ"] else token_id for token_id in vocabulary.encode(["Le cœur"])[0]]
    assert UNK in ids and pipeline.unknown_token_restorer.decode(ids, "fr") == "Le cœur"


def test_unknown_token_is_suppressed_only_in_the_language_of_the_new_script(import_parent, table, tmp_path):
    parent = import_parent("t5")
    prepare_pairs(table, parent, tmp_path / "data")
    run_training(tmp_path / "data", tmp_path, f"{TRAINING_FLAGS} --init-from {parent}")
    model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt", backend="eager")
    # Only <unk> has a positive logit.
    output = model.network.decoder.output
    output.weight = torch.nn.Parameter(torch.zeros_like(output.weight))
    output.bias = torch.nn.Parameter(20.0 * (torch.arange(len(output.weight)) == UNK))
    with pytest.warns(UserWarning, match="U\\+FFFD|truncated"):
        assert "\ufffd" in model.translate(NEW_SOURCES[0], target_lang="de")
        assert "\ufffd" not in model.translate(NEW_SOURCES[0], target_lang="zh")


def test_finetune_from_model_accepts_extended_data(table, tmp_path):
    parent_table = tmp_path / "parent.tsv"
    parent_table.write_text("Le chat dort.\tThe cat sleeps.\nElle mange.\tShe eats.\n")
    splits = f"--train {parent_table} --valid {parent_table}"
    run_cli_ok(f"prepare translation -s fr -t zh {splits} --skip-language-check --tokenizer words --dest {tmp_path}/a")
    flags = f"{TRAINING_FLAGS} --arch notes_transformer_tiny --encoder-layers 1 --decoder-layers 1"
    run_training(tmp_path / "a", tmp_path / "parent", flags)
    parent = tmp_path / "parent/checkpoint_last.pt"
    assert "added 21 words" in prepare_pairs(table, parent, tmp_path / "b", "--extra-vocab-size 21")

    run_training(tmp_path / "b", tmp_path / "child", f"{flags} --finetune-from-model {parent} --lr 1e-9")
    key = "encoder.embed_tokens.weight"
    embeddings = load_checkpoint_weights(tmp_path / "child/checkpoint_last.pt")[key]
    torch.testing.assert_close(embeddings[:-21], load_checkpoint_weights(parent)[key])


def test_shard_and_language_model_data_share_the_vocabulary(import_parent, covered_pairs, table, tmp_path):
    parent = import_parent("t5")
    prepare_pairs(table, parent, tmp_path / "first")
    shard = tmp_path / "shard.tsv"
    shard.write_text(table.read_text(encoding="utf-8") + "Le chat ☃.\t小猫。\n", encoding="utf-8")
    prepare_pairs(shard, tmp_path / "first", tmp_path / "second")
    assert read_vocabularies(tmp_path / "second").source.is_equivalent_to(read_vocabularies(tmp_path / "first").source)

    text = tmp_path / "text.txt"
    text.write_text("".join(f"{target} ☃\n" for _, target in covered_pairs[:50]), encoding="utf-8")
    run_cli_ok(f"prepare text --train {text} --vocab-from {parent} --dest {tmp_path}/text")
    assert read_vocabularies(tmp_path / "text").source.is_equivalent_to(read_checkpoint_vocabularies(parent).target)


@pytest.mark.parametrize("family", ["marian", "marian-separate-vocabs"])
def test_language_model_data_gets_the_target_tokenizer(import_parent, covered_pairs, tmp_path, family):
    parent = import_parent(family)
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{target}\n" for _, target in covered_pairs[:50]), encoding="utf-8")
    run_cli_ok(f"prepare text --train {text} --vocab-from {parent} --dest {tmp_path}/text")
    assert read_vocabularies(tmp_path / "text").source.is_equivalent_to(read_checkpoint_vocabularies(parent).target)


def test_extra_vocab_size_replaces_byte_fallback(translation_data, table, covered_pairs, tmp_path):
    prepare_pairs(table, translation_data, tmp_path / "data", "--extra-vocab-size 5")
    vocabulary, parent_vocabulary = (read_vocabularies(path).target for path in (tmp_path / "data", translation_data))
    assert_extends(vocabulary, parent_vocabulary, [target for _, target in covered_pairs], NEW_TARGETS)
    assert sum(len(symbol) > 1 for symbol in vocabulary.symbols[len(parent_vocabulary) :]) == 5
    pieces = vocabulary.tokenizer.tokenize(NEW_TARGETS[:1])[0]
    assert not any(piece.startswith("<0x") for piece in pieces) and len(pieces) < len(NEW_TARGETS[0])


def test_extended_wordpiece_classifier_trains_and_exports(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "a", "##a", "c", ".", "м"]
    tokenizer = transformers.BertTokenizer({token: token_id for token_id, token in enumerate(tokens)})
    tokenizer.add_tokens(["covid"])
    tokenizer.save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(tokenizer) + 2, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "model")
    run_cli_ok(f"import {tmp_path}/model --output {tmp_path}/parent.pt")
    lines = ["Привет, мир covid.", "The cats 小猫.", "мир catя", "Привет a 小狗"]
    table = tmp_path / "labelled.tsv"
    table.write_text("".join(f"{line}\t{index % 2}\n" for index, line in enumerate(lines)), encoding="utf-8")
    run_cli_ok(
        f"prepare classification --train {table} --valid {table} --text-columns 1 --label-column 2 "
        f"--vocab-from {tmp_path}/parent.pt --extra-vocab-size 20 --dest {tmp_path}/data"
    )
    vocabulary = read_vocabularies(tmp_path / "data").source
    parent_vocabulary = read_checkpoint_vocabularies(tmp_path / "parent.pt").source
    assert_extends(vocabulary, parent_vocabulary, ["The cats. A covid ca м"], lines)
    assert vocabulary.tokenizer.tokenize(["привет 小猫"]) == [["привет", "小", "猫"]] and "##猫" not in vocabulary.ids

    flags = f"--task notes_classification --arch notes_bert --init-from {tmp_path}/parent.pt --max-update 2 --cpu"
    run_training(tmp_path / "data", tmp_path, f"{flags} --freeze-layers 1")
    run_cli_ok(f"export {tmp_path}/checkpoint_last.pt --format huggingface --output {tmp_path}/export")
    exported_ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(lines, add_special_tokens=False)
    exported_embeddings = transformers.AutoModel.from_pretrained(tmp_path / "export").get_input_embeddings().weight
    embeddings = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")["encoder.embed_tokens.weight"]
    for external_ids, ids in zip(exported_ids.input_ids, vocabulary.encode(lines), strict=True):
        assert torch.equal(exported_embeddings[external_ids], embeddings[ids])

    table.write_text("the ☃ cat\t0\ncats ☃\t1\n", encoding="utf-8")
    run_cli_ok(
        f"prepare classification --train {table} --valid {table} --test {table} --text-columns 1 --label-column 2 "
        f"--vocab-from {tmp_path}/checkpoint_last.pt --dest {tmp_path}/test"
    )
    output = run_fairseq(
        "generate", f"{tmp_path}/test --task notes_classification --path {tmp_path}/checkpoint_last.pt"
    )
    assert len(parse_output_lines(output, "H")) == 2 and "reads them as <unk>" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--extra-vocab-size 5", "--extra-vocab-size requires --vocab-from"),
        ("--extra-vocab-size 0 --vocab-from a.pt", "--extra-vocab-size must be from 1"),
        ("--extra-vocab-size 5 --no-extend-vocab --vocab-from a.pt", "mutually exclusive"),
    ],
)
def test_extension_rejects_conflicting_flags(table, tmp_path, flags, message):
    assert message in run_cli_expect_error(f"prepare text --train {table} --dest {tmp_path}/data {flags}")


@pytest.mark.parametrize(("family", "is_restored"), [("t5-spiece", True), ("", False)])
def test_full_width_punctuation_is_restored_only_if_the_tokenizer_lacks_it(
    import_parent, tmp_path, family, is_restored
):
    """SentencePiece's default normalization is NFKC. A tokenizer that `prepare` trains keeps both widths."""
    targets = ["小猫，你在吗？", "Tom，他说：“好！”", "他在10:30吃了1,000个？！", "Yes, “no”, why?", "小狗; 好: 吗!"]
    table = tmp_path / "pairs.tsv"
    table.write_text("".join(f"Le chat {index}.\t{text}\n" for index, text in enumerate(targets)), encoding="utf-8")
    flags = f"--vocab-from {import_parent(family)}" if family else ""
    splits = f"--train {table} --valid {table}"
    run_cli_ok(f"prepare translation -s fr -t zh {splits} --skip-language-check {flags} --dest {tmp_path}/data")
    vocabulary = read_vocabularies(tmp_path / "data").target
    outputs = list(map(vocabulary.decode, vocabulary.encode(targets)))
    assert ("，" not in outputs[0]) == is_restored
    expected = [*targets[:-1], "小狗； 好： 吗！"] if is_restored else targets
    assert list(map(FullWidthRestorer(vocabulary).restore, outputs)) == expected


def test_new_language_token_starts_as_the_mean_language_token_in_frozen_embeddings(import_parent, table, tmp_path):
    parent = import_parent("m2m-100")
    prepare_pairs(table, parent, tmp_path / "data", target_language="qaa")
    run_training(tmp_path / "data", tmp_path, f"{TRAINING_FLAGS} --init-from {parent} --freeze-embeddings --lr 0")
    token_ids = read_vocabularies(tmp_path / "data").target.ids
    parent_symbols = get_language_symbols(read_checkpoint(parent).metadata.inference_config)
    embeddings = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")["decoder.embed_tokens.weight"]
    expected = embeddings[[token_ids[symbol] for symbol in parent_symbols]].mean(0)
    torch.testing.assert_close(embeddings[token_ids["__qaa__"]], expected)
