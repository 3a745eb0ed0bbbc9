"""Display tokens, and the spans of the source line."""

import pytest

import fairseq_plugin
from fairseq_plugin.pipelines.attention import build_display_tokens
from fairseq_plugin.text.tokenizers import TOKENIZERS
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.symbols import EOS, SPECIAL_SYMBOLS
from fairseq_plugin.visualization.tokens import relabel_surrogates


def build_tokens(kind, pieces):
    """Returns the display tokens of the space-separated `pieces`. No tokenizer model is needed."""
    tokenizer = object.__new__(TOKENIZERS[kind])
    tokenizer.tokenize = lambda lines: [[]]
    vocabulary = Vocabulary([*SPECIAL_SYMBOLS, *pieces.split()], [], tokenizer)
    return build_display_tokens([*range(len(SPECIAL_SYMBOLS), len(vocabulary)), EOS], vocabulary, 0)


def format_tokens(tokens):
    return "".join(("|" if token.continues_word else " ") + token.label for token in tokens).strip()


@pytest.mark.parametrize(
    ("kind", "pieces", "expected"),
    [
        ("sentencepiece", "▁l ' her be ▁ ici .", "l ' her|be ␣|ici . </s>"),
        ("sentencepiece", "▁na <0xC3> <0xAF> ve ▁我 们 <0xE9> <0xA5> <0x95>", "na|ï|…|ve 我 们 饕|…|… </s>"),
        ("sentencepiece", "▁です か ▁ไป ไหน", "です か ไป ไหน </s>"),
        ("huggingface", "token ##ize ##r , too", "token|##ize|##r , too </s>"),
        ("imported_tokenizer_file", "A Ġzoo keeper .", "A zoo|keeper . </s>"),
        ("moses_bpe", "a zoo@@ keep@@ er sleeps", "a zoo@@|keep@@|er sleeps </s>"),
        ("words", "a zoo keeper", "a zoo keeper </s>"),
    ],
    ids=range(7),
)
def test_display_tokens_group_pieces_into_words(kind, pieces, expected):
    assert format_tokens(build_tokens(kind, pieces)) == expected


def test_relabel_surrogates_matches_whole_words_only():
    tokens = relabel_surrogates(
        build_tokens("sentencepiece", "▁Tom ate ▁Ma ry ▁Tom ."), {"Tom": "%s", "Mary": "{name}"}
    )
    assert format_tokens(tokens) == "Tom|ate {name}|… %s . </s>"
    assert [token.surrogate for token in tokens] == ["", "", "Mary", "Mary", "Tom", "", ""]


# […] marks a span that bypasses the model, and (…) a span that a surrogate replaces.
@pytest.mark.parametrize(
    "annotated_line",
    [
        "Il aime le chat.",
        "[<p>-] Il aime [<b>]le chat[</b>] de ({name}) [🐈]. Elle est contente.[</p>]",
        "[<li title='Il aime'>]IL AIME LE CHAT AUJOURD’HUI.[</li>]",
        "Il aime le ch\u00adat.\t[12 + 3]\tElle cherche (https://example.com/chat).",
        "[<a title='Il aime le chat'>]Il[</a>] aime le v&eacute;lo [🐈] de ({chat}).",
        "[Il_aime le_chat]\tIl aime le ve\u0301lo.",
    ],
    ids=range(6),
)
def test_display_spans_classify_source_line(translator, annotated_line):
    line = annotated_line.translate(dict.fromkeys(map(ord, "[]()")))
    formats_by_kind = {"read": "{}", "around": "[{}]", "replaced": "({})"}
    spans = fairseq_plugin.load(translator).attention(line).spans
    assert "".join(formats_by_kind[kind].format(text) for text, kind in spans) == annotated_line
