"""Numbers are compared by value, and take the separators of the target language."""

import random
import re
from decimal import Decimal

import pytest
from babel.numbers import format_decimal

from fairseq_plugin.pipelines.translation.number_matching import localize_number, match_numbers
from fairseq_plugin.pipelines.translation.parts import LanguagePair


@pytest.mark.parametrize(
    ("direction", "source", "translation", "is_preserved"),
    [
        ("fr-en", "⟨1 250,5⟩", "1,250.5", True),
        ("fr-en", "⟨3,75⟩", "375", False),
        ("fr-en", "⟨3,05⟩", "3.5", False),
        ("fr-en", "⟨3,50⟩", "3.5", True),
        ("fr-en", "⟨1998⟩", "1989", False),
        ("fr-en", "⟨42⟩", "422", False),
        ("fr-en", "⟨18:45⟩", "at 6:45 pm", True),
        ("fr-en", "⟨18h00⟩", "at 6 p.m.", True),
        ("fr-en", "⟨18⟩", "6 dogs", False),
        ("fr-en", "⟨1⟩er", "the first", True),
        ("fr-en", "⟨1⟩er", "the 3rd", False),
        ("ar-en", "⟨٤٢⟩", "42", True),
        ("zh-en", "⟨5⟩万", "50,000", True),
        ("en-fr", "⟨8:15⟩ pm", "20 h 15", True),
        ("en-fr", "⟨8:15⟩ pm", "20 h 45", False),
        ("en-fr", "⟨8:15⟩ am", "20 h 15", False),
        ("en-de", "⟨8:15⟩ pm", "20.15 Uhr", True),
        ("en-fr", "1914-⟨18⟩", "de 1914 à 1918", True),
        ("en-fr", "1914-⟨18⟩", "de 1914 à 1919", False),
        ("en-fr", "the ⟨1980⟩s", "les années 80", True),
        ("en-fr", "⟨1.250⟩", "1 250", False),
        ("en-fr", "⟨100⟩ people on May 5", "le 5 100 personnes", True),
        ("en-de", "10/⟨31⟩/2013", "31.10.2013", True),
        ("en-de", "⟨3.14.2⟩", "3.14.2", True),
        ("source-target", "⟨1 250,5⟩", "1,250.5", True),
    ],
)
def test_numbers_match_by_value(direction, source, translation, is_preserved):
    span = source.index("⟨"), source.index("⟩") - 1
    matches = match_numbers(re.sub("[⟨⟩]", "", source), [span], translation, LanguagePair(*direction.split("-")))
    assert bool(matches) == is_preserved


@pytest.mark.parametrize("seed", range(3))
def test_localized_numbers_equal_babel_formats(seed):
    rng = random.Random(seed)
    for _ in range(100):
        languages = LanguagePair(*rng.sample(["en", "fr", "de", "ro", "pt_BR", "ru"], 2))
        value = Decimal(rng.randrange(10 ** rng.randint(1, 9))).scaleb(-rng.randint(0, 2))
        source, expected, other = (
            re.sub(r"\s", " ", format_decimal(number, locale=language))
            for number, language in zip((value, value, value + 1), (*languages, languages.target), strict=True)
        )
        assert localize_number(source, languages) == expected
        assert match_numbers(source, [(0, len(source))], expected, languages)
        assert not match_numbers(source, [(0, len(source))], other, languages)
