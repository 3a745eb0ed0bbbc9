"""Small real models, trained once per test run by fairseq-train on the quickstart's synthetic corpus."""

import functools
import os
import random

import pytest
from command_overhead import reduce_command_overhead  # noqa: F401
from filelock import FileLock
from support import SMALL_ENCODER_FLAGS, SMALL_MODEL_FLAGS, TRANSLATION_FLAGS, read_pairs, run_cli_ok, run_training
from synthetic_corpus import write_corpus

import fairseq_plugin

os.environ["FAIRSEQ_PLUGIN_MODEL_CACHE_MB"] = "0"  # no command under test writes to the user's cache
fairseq_plugin.register()

RECURRENT_FLAGS = "--decoder-embed-dim 32 --decoder-hidden-size 48"
LANGUAGE_MODEL_FLAGS = {
    "notes_ngram": "--order 3",
    "notes_nnlm": RECURRENT_FLAGS,
    "notes_rnn_lm": RECURRENT_FLAGS,
    "notes_lstm_lm": f"{RECURRENT_FLAGS} --decoder-layers 2",
    "notes_transformer_lm": "--decoder-embed-dim 32 --decoder-ffn-embed-dim 48 --decoder-layers 2 "
    "--tokens-per-sample 40",
    "notes_elmo": "--decoder-embed-dim 32",
}


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Gives a function that calls `build(directory)` in only one of the pytest-xdist workers, which all read it."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def build_directory(name, build):
        directory = shared_directory / name
        marker = shared_directory / f"{name}.complete"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker.exists():
                build(directory)
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def prepare_once(build_once):
    return lambda name, flags: build_once(name, lambda directory: run_cli_ok(f"prepare {flags} --dest {directory}"))


@pytest.fixture(scope="session")
def train_once(build_once):
    def train_model(name, data, flags):
        return build_once(name, lambda directory: run_training(data, directory, flags)) / "checkpoint_last.pt"

    return train_model


@pytest.fixture(scope="session")
def corpus(session_directory):
    write_corpus(session_directory / "text", train_size=2000, held_out_size=40)
    return session_directory / "text"


def format_split_flags(corpus):
    return " ".join(f"--{split} {corpus}/{split}.tsv" for split in ("train", "valid", "test"))


@pytest.fixture(scope="session")
def translation_data(prepare_once, corpus):
    return prepare_once("data", f"translation -s fr -t en {format_split_flags(corpus)} --vocab-size 560")


@pytest.fixture(scope="session")
def translator(train_once, translation_data):
    flags = f"{TRANSLATION_FLAGS} --max-epoch 8 --max-tokens 600 --optimizer notes_muon --weight-decay 0.15 --cpu"
    return train_once("translator", translation_data, flags)


@pytest.fixture(scope="session")
def two_vocabulary_translator(prepare_once, train_once, corpus):
    """Its data directory is `data` beside the checkpoint."""
    sizes = "--vocab-size 450 --target-vocab-size 400"
    data = prepare_once("two/data", f"translation -s fr -t en {format_split_flags(corpus)} {sizes}")
    return train_once("two", data, f"{TRANSLATION_FLAGS} --max-epoch 6 --max-tokens 600 --optimizer notes_muon")


@pytest.fixture(params=["translator", "two_vocabulary_translator"])
def parametrized_translator(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def upstream_flags():
    decoder_flags = "--decoder-embed-dim 64 --decoder-ffn-embed-dim 128 --decoder-attention-heads 4"
    training_flags = "--optimizer adam --lr 3e-3 --max-tokens 600 --num-workers 0"
    return f"--arch transformer {SMALL_MODEL_FLAGS} {decoder_flags} {training_flags}"


@pytest.fixture(scope="session")
def text_data(prepare_once, corpus):
    for split in ("train", "valid"):
        lines = (english + "\n" for _, english in read_pairs(corpus / f"{split}.tsv"))
        (corpus / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
    return prepare_once("text-data", f"text --train {corpus}/train.txt --valid {corpus}/valid.txt")


@pytest.fixture(scope="session")
def masked_lm(train_once, text_data):
    flags = f"--task notes_masked_lm --arch notes_bert_small {SMALL_ENCODER_FLAGS} --max-epoch 8 --max-tokens 600"
    return train_once("masked", text_data, f"{flags} --optimizer notes_muon")


@pytest.fixture(scope="session")
def get_language_model(train_once, text_data):
    @functools.cache
    def train_language_model(arch):
        flags = f"--task notes_language_modeling --arch {arch} {LANGUAGE_MODEL_FLAGS[arch]}"
        return train_once(arch, text_data, f"{flags} --max-tokens 300 --max-epoch 3 --lr 0.01")

    return train_language_model


@pytest.fixture(scope="session", params=LANGUAGE_MODEL_FLAGS)
def language_model(request, get_language_model):
    return get_language_model(request.param)


@pytest.fixture(scope="session")
def word_data(session_directory, prepare_once):
    """Animals and vehicles, in separate contexts. "once" is too rare for a vector."""
    choose = random.Random(0).choice
    topics = [("cat dog fox cow", "eats sleeps runs purrs"), ("car bus van tram", "drives parks honks stalls")]
    lines = ["once"] + [" ".join(choose(words.split()) for words in choose(topics) * 3) for _ in range(1500)]
    path = session_directory / "words.txt"
    path.write_text("\n".join(lines) + "\n")
    return prepare_once("words", f"text --train {path} --valid {path} --tokenizer words")


@pytest.fixture(scope="session")
def word_vectors(train_once, word_data):
    flags = "--task notes_word2vec --arch notes_skipgram --encoder-embed-dim 16 --subsample 0 --max-epoch 2"
    return train_once("skipgram", word_data, flags)


@pytest.fixture(scope="session")
def lstm_translator(train_once, translation_data):
    flags = "--task notes_translation --arch notes_lstm --encoder-embed-dim 48 --encoder-hidden-size 64"
    return train_once("lstm", translation_data, f"{flags} --max-epoch 6 --max-tokens 400 --lr 0.01")


def assign_label(sentence):
    """By frequency the labels go "plain fact", "negated", "dated": the reverse of alphabetical order."""
    return "dated" if "today" in sentence else "negated" if " not " in sentence else "plain fact"


@pytest.fixture(scope="session")
def classification_data(prepare_once, corpus, masked_lm):
    for split in ("train", "valid"):
        rows = (f"{english}\t{assign_label(english)}\n" for _, english in read_pairs(corpus / f"{split}.tsv"))
        (corpus / f"{split}-labels.tsv").write_text("text\tlabel\n" + "".join(rows), encoding="utf-8")
    splits = f"--train {corpus}/train-labels.tsv --valid {corpus}/valid-labels.tsv"
    columns = "--text-columns text --label-column label"
    return prepare_once("labelled", f"classification {splits} {columns} --vocab-from {masked_lm}")


@pytest.fixture(scope="session")
def classifier(train_once, classification_data, masked_lm):
    flags = f"--task notes_classification --arch notes_bert_small --init-from {masked_lm} --lr 2e-3 --max-epoch 3"
    return train_once("classifier", classification_data, flags)
