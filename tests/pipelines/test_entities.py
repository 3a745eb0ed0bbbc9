"""Entities in compounds and beside emoji, from an imported BERT whose weights give each token a fixed tag."""

import pytest
import torch
import transformers
from support import run_cli_ok

import fairseq_plugin

TOKENS_BY_TAG = {
    "O": "[PAD] [CLS] [SEP] [MASK] - / # . : to met https org bound",
    "B-LOC": "Oslo Ber Stoke pan",
    "I-LOC": "##gen & Trent",
    "B-PER": "[UNK] Jean 🎅",
    "I-PER": "Luc 🙂",
}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("entities") / "source"
    classes = {token: index for index, tokens in enumerate(TOKENS_BY_TAG.values()) for token in tokens.split()}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(classes), id2label=dict(enumerate(TOKENS_BY_TAG)), **sizes)
    model = transformers.BertForTokenClassification(config)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(name.endswith("LayerNorm.weight"))
    model.bert.embeddings.word_embeddings.weight.data = torch.eye(8)[list(classes.values())]
    model.classifier.weight.data = torch.eye(len(TOKENS_BY_TAG), 8)
    model.save_pretrained(directory)
    token_ids = {token: token_id for token_id, token in enumerate(classes)}
    transformers.BertTokenizer(token_ids, do_lower_case=False).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def tagger(source_directory):
    path = source_directory.with_name("tagger.pt")
    run_cli_ok(f"import {source_directory} --output {path}")
    return fairseq_plugin.load(path, "cpu")


def find_entity_texts(tagger, line):
    return [entity["text"] for entity in tagger.tag(line, json=True)["entities"]]


@pytest.mark.parametrize(
    "line", ["Oslo-Bergen", "to Bergen/Oslo-Stoke.", "met Jean-Oslo", "Oslo-bound", "to #Oslo", "Stoke&Trent-Oslo"]
)
def test_entities_in_compounds_match_transformers(source_directory, tagger, line):
    reference = transformers.pipeline("ner", str(source_directory), aggregation_strategy="first", device="cpu")
    expected = [(entity["entity_group"], entity["start"], entity["end"]) for entity in reference(line)]
    result = tagger.tag(line, json=True)
    assert [(entity["type"], entity["start"], entity["end"]) for entity in result["entities"]] == expected != []
    assert len(result["tags"]) == len(line.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("met Jean-Luc", ["Jean-Luc"]),
        ("pan-Oslo", ["pan-Oslo"]),
        ("https://to.org/Oslo", []),
        ("Os\u00adlo-Bergen", ["Os\u00adlo", "Bergen"]),
    ],
)
def test_names_and_urls_are_not_split(tagger, line, expected):
    assert find_entity_texts(tagger, line) == expected


def test_compound_is_one_unit_for_a_tagger_trained_on_first_tokens(tagger, monkeypatch):
    monkeypatch.setattr(tagger.checkpoint.metadata, "training_history", {"validations": []})
    assert find_entity_texts(tagger, "Oslo-Bergen") == ["Oslo-Bergen"]


@pytest.mark.parametrize(
    ("line", "expected_tags", "expected_entities"),
    [
        ("Jean Luc 🙂 met", "B-PER I-PER O O", ["Jean Luc"]),
        ("Jean🙂", "B-PER", ["Jean"]),
        ("🇳🇴 Luc", "O B-PER", ["Luc"]),
        ("met 😀", "O O", []),  # <unk>
        ("met 🎅", "O B-PER", ["🎅"]),  # in the vocabulary, and an entity by itself
    ],
)
def test_emoji_is_not_part_of_a_name(tagger, line, expected_tags, expected_entities):
    assert tagger.tag(line) == expected_tags.split()
    assert find_entity_texts(tagger, line) == expected_entities
