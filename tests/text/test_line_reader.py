"""Reading lines and tables in different encodings and dialects."""

import gzip
import random
import unicodedata

import pytest

from fairseq_plugin import InputError
from fairseq_plugin.data.readers.corpora import read_labelled_table, read_parallel_corpus
from fairseq_plugin.text.line_reader import read_lines
from fairseq_plugin.text.normalization import normalize_text

NORMALIZED_TEXT = "L'élève écrit à sa mère.\nOù est le café ?\n"
CONTENT_BY_FILE_NAME = {
    "bom.txt": NORMALIZED_TEXT.encode("utf-8-sig"),
    "utf16.txt": NORMALIZED_TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.txt": ("\ufeff" + NORMALIZED_TEXT).encode("utf-16-be"),
    "no_final_newline.txt": NORMALIZED_TEXT.rstrip().encode(),
    "decomposed.txt": unicodedata.normalize("NFD", NORMALIZED_TEXT).encode(),
    "typographic.txt": NORMALIZED_TEXT.replace("'", "’").replace(" ?", "\u202f?").replace("sa ", "sa\u00a0").encode(),
    "embedded_separators.txt": NORMALIZED_TEXT.replace("sa ", "sa\r").replace("est ", "est\u2028").encode(),
    "compressed.txt.gz": gzip.compress(NORMALIZED_TEXT.encode()),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write_content


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_file_variants_normalize_to_same_lines(write_file, name):
    assert [
        normalize_text(line) for line in read_lines(write_file(name, CONTENT_BY_FILE_NAME[name]))
    ] == NORMALIZED_TEXT.splitlines()


@pytest.mark.parametrize("seed", range(10))
def test_read_lines_round_trips_encodings_and_line_endings(write_file, seed):
    rng = random.Random(seed)
    lines = ["x" + "".join(rng.choices('aé 上\u0a0a"\t\u2028\x85😀', k=rng.randrange(30))) for _ in range(40)]
    content = rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert list(read_lines(write_file("lines", content))) == lines


def test_encoding_error_names_line_and_flag(write_file):
    path = write_file("legacy.fr", ("Bonjour.\n" + NORMALIZED_TEXT).encode("cp1252"))
    with pytest.raises(InputError, match=r"legacy\.fr, line 2: .*--encoding"):
        list(read_lines(path))
    assert list(read_lines(path, "cp1252"))[1:] == NORMALIZED_TEXT.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mac", b"one\rtwo\r", "CR alone"),
        ("no-bom", "ab\n".encode("utf-16-le"), "--encoding"),
        ("truncated.gz", gzip.compress(NORMALIZED_TEXT.encode())[:-9], "cannot read"),
        ("long-line", b"a" * 1_100_000, "line 1: longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_raises_input_error(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        list(read_lines(write_file(name, content)))


def test_tsv_keeps_literal_quotes_and_ignores_extra_columns(write_file):
    path = write_file("pairs.tsv", 'fr\ten\nIl dit : "Viens.\tHe says, "Come.\tcredit\n\n"Non"\t"No"\n')
    pairs = [example.texts for example in read_parallel_corpus([path], ["fr", "en"], "utf-8")]
    assert pairs == [('Il dit : "Viens.', 'He says, "Come.'), ('"Non"', '"No"')]


@pytest.mark.parametrize(
    "content",
    [
        "text\tlabel\nBon; très bon\tyes\nFroid, cher\tno\n",
        '"text"\t"label"\n"Bon; très bon"\t"yes"\n"Froid, cher"\t"no"\n',
        '\ufeffAvis;\r\n\r\nText;LABEL\r\n"Bon; très bon";yes\r\n;\r\nFroid, cher;no\r\n',
        'id,"label","text"\n1,yes,Bon; très bon\n2, no,"Froid,\ncher"\n',
    ],
)
def test_labelled_table_dialects(write_file, content):
    examples = read_labelled_table(write_file("table", content), ["text"], "label", "utf-8")
    assert [(normalize_text(example.texts[0]), example.label) for example in examples] == [
        ("Bon; très bon", "yes"),
        ("Froid, cher", "no"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence\tlabel\na\tb\n", "line 1: no column 'text'; the columns are sentence, label"),
        ("text\tlabel\na\tb\nc\n", "line 3: 1 columns"),
        ("text,label\na,b\nc, d,e\n", "line 3: 3 columns"),
        ('text,label\n"a,b\nc,d\n', "line 2: .*quotation marks"),
        ("text\tlabel\na\t \n", "line 2: the column 'label' is empty"),
    ],
)
def test_malformed_table_error_names_line(write_file, content, message):
    with pytest.raises(InputError, match=message):
        list(read_labelled_table(write_file("table", content), ["text"], "label", "utf-8"))


def test_tsv_unescapes_doubled_quotes(write_file):
    path = write_file("pairs.tsv", '"Il dit ""non""."\t"""No."""\n')
    assert next(read_parallel_corpus([path], ["fr", "en"], "utf-8")).texts == ('Il dit "non".', '"No."')


@pytest.mark.parametrize("content", ["a", "ab", "a\n", "\n", "é"])
def test_read_lines_handles_file_shorter_than_bom(write_file, content):
    assert list(read_lines(write_file("short", content))) == content.splitlines()
