import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    TRANSLATION_FLAGS,
    load_checkpoint_weights,
    parse_validation_metric,
    run_cli_expect_error,
    run_cli_ok,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.data.word_vectors import read_word_vectors
from fairseq_plugin.datasets.word2vec import BlockDataset

LSTM_FLAGS = "--task notes_language_modeling --arch notes_lstm_lm --decoder-hidden-size 8 --max-update 3"
# Files that gensim 4.4.0 wrote for random vectors. They are stored because gensim has no build for Python 3.14.
GENSIM_DIRECTORY = Path(__file__).parent / "gensim"
EMBEDDING_KEY = "decoder.embed_tokens.weight"


@pytest.mark.parametrize("flags", ["notes_cbow", "notes_skipgram", "notes_cbow --optimizer adam --lr 0.02"])
def test_words_with_similar_contexts_are_nearest_neighbors(word_data, tmp_path, flags):
    run_training(word_data, tmp_path, f"--task notes_word2vec --arch {flags} --subsample 0 --max-epoch 2")
    line, blank_line = run_cli_ok(f"similar {tmp_path}/checkpoint_last.pt --top 3", "cat\n\n").splitlines()
    assert set(line.split("\t")[::2]) == {"dog", "fox", "cow"} and blank_line == ""


def test_export_and_nearest_neighbors_match_gensim(word_vectors, tmp_path):
    header, *lines = (GENSIM_DIRECTORY / "topics.txt").read_text().splitlines()
    gensim_vectors = {word: np.array(values, np.float32) for word, *values in map(str.split, lines)}
    state = torch.load(word_vectors)
    ids = fairseq_plugin.load(word_vectors).vocabularies.source.ids
    for word, vector in gensim_vectors.items():
        state["model"]["encoder.embed_tokens.weight"][ids[word]] = torch.from_numpy(vector)
    torch.save(state, tmp_path / "model.pt")

    run_cli_ok(f"export {tmp_path}/model.pt --format word2vec --output {tmp_path}/vectors.txt")
    exported_header, *lines = (tmp_path / "vectors.txt").read_text().splitlines()
    assert exported_header == header
    exported_vectors = {word: np.array(values, np.float32) for word, *values in (line.split(" ") for line in lines)}
    np.testing.assert_equal(exported_vectors, gensim_vectors)
    model = fairseq_plugin.load(tmp_path / "model.pt")
    np.testing.assert_allclose(gensim_vectors["cat"], model.embed("cat"), rtol=1e-6)
    for query, expected in json.loads((GENSIM_DIRECTORY / "neighbours.json").read_text()).items():
        assert model.similar(query, top=5) == [(word, pytest.approx(cosine, abs=1e-5)) for word, cosine in expected]


def test_word_vectors_are_context_independent(word_vectors):
    first, second = fairseq_plugin.load(word_vectors).embed(["dog eats zorp", "bus dog"], words=True)
    assert np.array_equal(first[0], second[1]) and first[0].any() and not first[2].any()


@pytest.mark.parametrize(
    ("word", "reason"), [("zorp", "not in the vocabulary"), ("once", "--min-count 5"), ("Cat", "try 'cat'")]
)
def test_unknown_word_error_names_word_and_reason(word_vectors, word, reason):
    message = run_cli_expect_error(f"similar {word_vectors}", f"cat\ndog + {word}\n")
    assert f"line 2: the model has no vector for '{word}'" in message and reason in message


def test_subsampling_and_negative_sampling_match_formulas():
    counts = np.array([0, 0, 0, 0, 90000, 9000, 1000])
    tokens = np.random.default_rng(0).permutation(np.repeat(np.arange(7), counts))
    dataset = BlockDataset(tokens, counts, subsample=0.02, seed=1, is_training=True)
    batch = dataset.collater(list(range(len(dataset))))["net_input"]
    ratio = 0.02 / (counts[4:] / counts.sum())
    retained_counts = batch["words"].flatten().bincount()[4:].numpy()
    np.testing.assert_allclose(retained_counts, counts[4:] * np.minimum(ratio**0.5 + ratio, 1), rtol=0.03)
    negative_counts = batch["negatives"].flatten().bincount().numpy()
    np.testing.assert_allclose(negative_counts / negative_counts.sum(), counts**0.75 / (counts**0.75).sum(), atol=0.01)


def test_corpus_below_min_count_is_an_error(tmp_path):
    (tmp_path / "text").write_text("all of these are rare\n")
    run_cli_ok(f"prepare text --train {tmp_path}/text --valid {tmp_path}/text --tokenizer words --dest {tmp_path}/d")
    with pytest.raises(InputError, match="fewer than 2 words that occur at least --min-count 5 times"):
        run_training(tmp_path / "d", tmp_path, "--task notes_word2vec --arch notes_cbow --max-epoch 1")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_init_embeddings_from_checkpoint(word_data, word_vectors, tmp_path, is_frozen):
    freeze_flag = "--freeze-embeddings" if is_frozen else ""
    flags = f"{LSTM_FLAGS} --decoder-embed-dim 16 --init-embeddings {word_vectors} {freeze_flag}"
    log = run_training(word_data, tmp_path, flags)
    assert "covers 16 of the 17 symbols of decoder.embed_tokens, and 100.0% of the training text" in log
    initial_embeddings = load_checkpoint_weights(word_vectors)["encoder.embed_tokens.weight"]
    final_embeddings = load_checkpoint_weights(tmp_path / "checkpoint_last.pt")[EMBEDDING_KEY]
    assert torch.equal(initial_embeddings[5:21], final_embeddings[5:21]) == is_frozen
    assert torch.allclose(initial_embeddings[5:21], final_embeddings[5:21], atol=0.05)


@pytest.mark.parametrize("header", ["", "4 64\r\n"], ids=["glove", "word2vec"])
def test_init_embeddings_from_text_file_maps_words_to_subwords(translation_data, tmp_path, header):
    rows = {
        word: np.random.default_rng(len(word)).normal(size=64).round(3) / 8 for word in ("the", "il", ". . .", "zorp")
    }
    text = header + "".join(f"{word} {' '.join(map(str, row))} \r\n" for word, row in rows.items())
    (tmp_path / "vectors").write_text(text, encoding="utf-8-sig")
    assert parse_validation_metric(
        run_training(
            translation_data,
            tmp_path,
            f"{TRANSLATION_FLAGS} --init-embeddings {tmp_path}/vectors --freeze-embeddings --max-update 2",
        ),
        "loss",
    )
    (tmp_path / "vectors").unlink()
    model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt", "cpu")
    for piece, word in (("▁the", "the"), ("▁Il", "il")):
        np.testing.assert_allclose(
            model.pipeline.input_module.embed_tokens.weight[model.vocabularies.source.ids[piece]], rows[word], rtol=1e-6
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat 1 2 3\n", "has vectors of dimension 3, but the model has --decoder-embed-dim 2"),
        ("cat 1 2\ndog 1\n", "line 2: not a word followed by 2 numbers"),
        ("cat 1 2\ndog 1 2 3\n", "line 2: not a word followed by 2 numbers"),
        ("cat 1 nan\n", "line 1: not a word followed by 2 numbers"),
        ("5 2\ncat 1 2\n", "contains 1 vectors, but its header declares 5"),
        ("zorp 1 2\n", "has no vector for any word in the data's vocabulary"),
        ("", "contains no vectors"),
    ],
)
def test_invalid_init_embeddings_file_is_an_error(word_data, tmp_path, text, message):
    (tmp_path / "vectors").write_text(text)
    with pytest.raises(InputError, match=message):
        run_training(word_data, tmp_path, f"{LSTM_FLAGS} --decoder-embed-dim 2 --init-embeddings {tmp_path}/vectors")


@pytest.mark.parametrize("name", ["vectors.bin", "vectors.bin.gz", "vectors.txt"])
def test_read_gensim_files_with_no_break_space_in_word(tmp_path, name):
    contents = (GENSIM_DIRECTORY / name.removesuffix(".gz")).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(contents) if name.endswith(".gz") else contents)
    embed_dim, vectors = read_word_vectors(tmp_path / name, {"cat", "dog", "été"})
    assert embed_dim == 5
    rows = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)  # the vectors that gensim saved
    np.testing.assert_equal(vectors, {"cat": rows[1], "été": rows[3]})


def test_vector_encoding_error_does_not_suggest_encoding_flag(tmp_path):
    (tmp_path / "vectors").write_bytes("cat 1 2\nété 1 2\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 2: not UTF-8 text.*Save it as UTF-8$"):
        read_word_vectors(tmp_path / "vectors", {"cat"})
