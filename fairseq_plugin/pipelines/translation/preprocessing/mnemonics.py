"""Menu mnemonics (access keys): the & of "E&xit" in Windows and Qt, and the _ of "_Open" in GTK."""

from typing import NamedTuple

from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.utils.lazy_pattern import compile_lazily

MAX_LABEL_WORD_COUNT = 8
MIN_UNKNOWN_WORD_LENGTH = 4  # a shorter unknown word with an ampersand is an abbreviation, such as b&w
_MARKER = compile_lazily(r"&(?:amp;)?|_")
_MARKED_WORD = compile_lazily(
    r"(?<![^\s(-])(?P<left>\p{L}*+)(?P<marker>&amp;|[&_])(?P<right>\p{L}++)(?=[\s:…?!,)'-]|\.\.\.|$)"
)


class Mnemonic(NamedTuple):
    marker: str
    letter: str
    offset: int  # of `marker`, in the source line


def find_mnemonic(line: str, vocab_stats: VocabularyStats) -> Mnemonic | None:
    """Returns the mnemonic of `line` if it is a short label with one marker, and not a name such as AT&T or user_id."""
    if len(_MARKER.findall(line)) != 1 or not (match := _MARKED_WORD.search(line)):
        return None
    is_sentence = line.rstrip().endswith(".") and not line.rstrip().endswith("...")
    if is_sentence or len(line.split()) > MAX_LABEL_WORD_COUNT:
        return None
    left, marker, right = match.group("left", "marker", "right")

    def is_known(word: str) -> bool:
        return any(map(vocab_stats.get_word_count, (word.lower(), word.capitalize())))

    if left and (not right.islower() or all(len(half) > 1 and is_known(half) for half in (left, right))):
        return None
    word = left + right
    if marker == "_":
        is_label = not line.replace("_", "").lstrip()[0].islower() and (word.istitle() or is_known(word))
    else:
        is_label = not left or len(word) >= MIN_UNKNOWN_WORD_LENGTH or is_known(word)
    return Mnemonic(marker, right[0], match.start("marker")) if is_label else None
