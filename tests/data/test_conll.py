"""The CoNLL reader, entity decoding and word segmentation."""

import json
import random
import re

import pytest
from seqeval.metrics.sequence_labeling import get_entities
from support import run_cli_expect_error

from fairseq_plugin import InputError
from fairseq_plugin.data.readers.conll import read_tagged_sentences
from fairseq_plugin.data.readers.tag_columns import ConllColumns
from fairseq_plugin.text.entities import find_entities
from fairseq_plugin.text.word_segmentation import find_words, get_unit_texts

EXPECTED_SENTENCES = [
    ("# Ada Lovelace met Bob", ("O", "B-PER", "I-PER", "O", "B-PER")),
    ('#london " Rome Oslo', ("B-LOC", "O", "B-LOC", "B-LOC")),
]
IOB2 = '#\tO\nAda\tB-PER\nLovelace\tI-PER\nmet\tO\nBob\tB-PER\n\n#london\tB-LOC\n"\tO\nRome\tB-LOC\nOslo\tB-LOC\n'
IOB1 = IOB2.replace("B-PER", "I-PER").replace("B-LOC", "I-LOC", 2)
IOB2_WITH_IDS = "\n\n".join(
    "\n".join(f"{number}\t{row}" for number, row in enumerate(sentence.splitlines(), 1))
    for sentence in IOB2.split("\n\n")
)
FILE_VARIANTS = {
    "tabs": IOB2,
    "spaces": IOB2.replace("\t", "   "),
    "tab between sentences": IOB2.replace("\n\n", "\n\t\n\n"),
    "windows": "\ufeff" + IOB2.replace("\n", "\r\n"),
    "spreadsheet": "word\ttag\n" + IOB2.replace('"', '""""').replace("\n\n", "\n\t\n"),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + IOB1.replace("\t", " NN I-NP "),
    "comments": "# id 7\tdomain=en\n# note\n" + IOB2.replace("\n\n", "\n\n# sent_id = 2\n"),
    "BIOES": IOB2.replace("I-PER", "E-PER").replace("Bob\tB", "Bob\tS").replace("B-LOC", "S-LOC"),
    "numbered": IOB2_WITH_IDS,
    "global.columns": "# global.columns = ID FORM NER NOTE\n" + re.sub("(?m)(?<=.)$", "\tx", IOB2_WITH_IDS),
    "header with a later column": "token\tner\tannotator\n" + re.sub("(?m)(?<=.)$", "\tann", IOB2),
    "JSON Lines": "".join(
        json.dumps({"id": 1, "tokens": text.split(), "pos_tags": ["X"] * len(tags), "ner_tags": tags}) + "\n"
        for text, tags in EXPECTED_SENTENCES
    ),
}


def read_conll(tmp_path, text, *columns):
    (tmp_path / "a").write_bytes(text.encode())
    return [
        (example.texts[0], example.tags)
        for example in read_tagged_sentences(tmp_path / "a", "utf-8", ConllColumns(*columns))
    ]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_conll_variants_parse_identically(tmp_path, variant):
    assert read_conll(tmp_path, FILE_VARIANTS[variant]) == EXPECTED_SENTENCES


def test_conll_u_reads_words_and_selected_tag_column(tmp_path):
    rows = ["1-2 du _ _ _", "1 de de ADP P", "2 le le DET D", "2.1 x x X X", "3 10~000 _ NUM N", "4 # # SYM S"]
    text = "# text = du 10 000 #\n" + "".join(
        row.replace(" ", "\t").replace("~", " ") + "\t_" * 5 + "\n" for row in rows
    )
    assert read_conll(tmp_path, text) == [("de le 10 000 #", ("ADP", "DET", "NUM", "NUM", "SYM"))]
    assert read_conll(tmp_path, text, None, "xpos")[0][1] == ("P", "D", "N", "N", "S")
    with pytest.raises(InputError, match="line 4: the tag of 'le' is missing"):
        read_conll(tmp_path, text.replace("DET", "_"))


@pytest.mark.parametrize(
    ("split", "old_text", "new_text", "message"),
    [
        ("train", "met\tO", "met", "train, line 4: a tag is missing"),
        ("train", "#london\tB-LOC", "#london\t", "train, line 7: a tag is missing"),
        ("train", "met\tO", "met\t0", "train, line 4: the tag '0' is not O"),
        ("valid", "Oslo\tB-LOC", "Oslo\tB-CITY", "valid, line 10: unknown tag 'B-CITY'"),
    ],
)
def test_invalid_conll_row_reports_line_and_writes_nothing(tmp_path, split, old_text, new_text, message):
    for name in ("train", "valid"):
        (tmp_path / name).write_text(IOB2.replace(old_text, new_text) if name == split else IOB2)
    assert message in run_cli_expect_error(
        f"prepare tagging --train {tmp_path}/train --valid {tmp_path}/valid --dest {tmp_path}/d"
    )
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    "text",
    [
        "1\tBank\tB-ORG\tO\n2\tof\tI-ORG\tO\n3\tPeru\tI-ORG\tB-LOC\n",
        "1\tBank\tB-ORG\tO\n2\tof\tI-ORG\tO\n3\tPeru\tI-ORG\tO\n",
        "1\tBank\tB-ORG\t-\tmia\n2\tof\tI-ORG\t-\tmia\n3\tPeru\tI-ORG\t-\t-\n",
        "1\tBank\tNOUN\tmia\n2\tof\tADP\tmia\n3\tPeru\tPROPN\tmia\n",
    ],
)
def test_ambiguous_tag_column_requires_label_column(tmp_path, text):
    with pytest.raises(InputError, match="--label-column 3"):
        read_conll(tmp_path, text)
    assert read_conll(tmp_path, text, None, "3") == [
        ("Bank of Peru", tuple(line.split("\t")[2] for line in text.splitlines()))
    ]


def test_form_with_spaces_continues_its_entity(tmp_path):
    assert read_conll(tmp_path, "ở\tO\nHà Nội\tS-LOC\nhôm nay\tO\n") == [
        ("ở Hà Nội hôm nay", ("O", "B-LOC", "I-LOC", "O", "O"))
    ]


def test_global_columns_overrides_conll_u_positions(tmp_path):
    text = "# global.columns = ID UPOS LEMMA FORM HEAD\n1\tNOUN\tdog\tDogs\t2\n2\tVERB\tbark\tbarked\t0\n"
    assert read_conll(tmp_path, text) == [("Dogs barked", ("NOUN", "VERB"))]
    assert read_conll(tmp_path, text, "lemma", "HEAD") == [("dog bark", ("2", "0"))]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "line 1: 'tokens' and 'tags' must be lists of equal length"),
        ({"tokens": ["a"], "coarse": ["N"], "fine": ["NN"]}, "pass --label-column .* coarse, fine"),
        ({"text": "a", "label": "O"}, "pass --text-columns"),
        ([{"tokens": ["a"], "tags": ["O"]}], "is one JSON array"),
        ({"tokens": ["a"], "tags": [None]}, "the tag of 'a' is missing"),
    ],
)
def test_invalid_tagged_json_is_rejected(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read_conll(tmp_path, json.dumps(record))


def test_find_entities_matches_seqeval():
    rng = random.Random(0)
    for _ in range(500):
        tags = rng.choices(["O", "B-a", "I-a", "B-b-c", "I-b-c", "E-a", "S-a"], k=8)
        assert [(name, start, end - 1) for name, start, end in find_entities(tags)] == get_entities(tags)


@pytest.mark.parametrize(
    "units",
    [
        "(|Berlin|'s|).",
        "“|U.S.|”,",
        "@ada|:",
        "😀|Zoe\u0308|👩\u200d👩\u200d👧",
        "Jean-Paul|,|Bob",
        "$|1,250.75|.",
        "https://example.org/a?b=1|.",
        "我|爱|Rome|。",
        "don't",
    ],
)
def test_word_segmentation_splits_units(units):
    line = " \u00a0" + units.replace("|", "")
    assert get_unit_texts(line, find_words(line)) == units.split("|")


def test_word_segmentation_preserves_non_whitespace_characters():
    rng = random.Random(0)
    for _ in range(2000):
        line = "".join(rng.choices("as.'’#@-,1 \t中é\u0301😀\x1c", k=12))
        words = find_words(line)
        assert len(words) == len(line.split())
        assert "".join(get_unit_texts(line, words)) == "".join(line.split())
