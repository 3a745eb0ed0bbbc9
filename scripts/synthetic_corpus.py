"""Writes a synthetic French-English corpus from a small grammar with agreement, negation and adjective order.

Usage: python scripts/synthetic_corpus.py OUTPUT_DIRECTORY
"""

import random
import re
import sys
from pathlib import Path

type Pair = tuple[str, str]  # French, English

QUICKSTART_PAIR = "Je suis étudiant.", "I am a student."

# French, English, person (0 to 5), gender
PRONOUNS = [
    ("je", "I", 0, "mf"),
    ("tu", "you", 1, "mf"),
    ("il", "he", 2, "m"),
    ("elle", "she", 2, "f"),
    ("nous", "we", 3, "mf"),
    ("vous", "you", 4, "mf"),
    ("ils", "they", 5, "m"),
    ("elles", "they", 5, "f"),
]
TO_BE = [("suis", "am"), ("es", "are"), ("est", "is"), ("sommes", "are"), ("êtes", "are"), ("sont", "are")]
ER_VERB_ENDINGS = ["e", "es", "e", "ons", "ez", "ent"]
VERBS = {"aim": "like", "cherch": "seek", "trouv": "find", "dessin": "draw", "visit": "visit", "gard": "keep"}
# masculine, feminine, English
OCCUPATIONS = [
    ("étudiant", "étudiante", "student"),
    ("avocat", "avocate", "lawyer"),
    ("chanteur", "chanteuse", "singer"),
    ("boulanger", "boulangère", "baker"),
    ("musicien", "musicienne", "musician"),
    ("infirmier", "infirmière", "nurse"),
]
# French, gender, English
OBJECT_NOUNS = [
    ("jardin", "m", "garden"),
    ("chat", "m", "cat"),
    ("livre", "m", "book"),
    ("vélo", "m", "bicycle"),
    ("maison", "f", "house"),
    ("voiture", "f", "car"),
    ("pomme", "f", "apple"),
    ("fleur", "f", "flower"),
]
PRENOMINAL_ADJECTIVES = [("petit", "petite", "small"), ("grand", "grande", "big"), ("joli", "jolie", "pretty")]
COLOR_ADJECTIVES = [
    ("vert", "verte", "green"),
    ("noir", "noire", "black"),
    ("blanc", "blanche", "white"),
    ("rouge", "rouge", "red"),
]
PREDICATE_ADJECTIVES = [("content", "contente", "happy"), ("fatigué", "fatiguée", "tired"), ("prêt", "prête", "ready")]
ADVERBS = [("aujourd'hui", "today"), ("maintenant", "now"), ("ici", "here"), ("à Paris", "in Paris")]


def pluralize_word(word: str, is_plural: bool) -> str:
    return f"{word}s" if is_plural else word


class Grammar:
    """Samples sentence pairs. The corpus of a seed depends on the order of the calls to `rng`."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def sample_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_inflected_word(self, words: list[tuple[str, str, str]], gender: str, is_plural: bool) -> Pair:
        """Only the French word is inflected."""
        masculine, feminine, english = self.rng.choice(words)
        return pluralize_word(masculine if gender == "m" else feminine, is_plural), english

    def sample_noun_phrase(
        self, noun: Pair, gender: str, is_plural: bool, is_definite: bool, allow_color: bool
    ) -> Pair:
        """Adds an article and optional adjectives to `noun`, whose French word is already inflected."""
        french = noun[0]
        english = pluralize_word(noun[1], is_plural)
        if allow_color and self.sample_bool(0.5):
            color = self.sample_inflected_word(COLOR_ADJECTIVES, gender, is_plural)
            french = f"{french} {color[0]}"
            english = f"{color[1]} {english}"
        if self.sample_bool(0.3):
            adjective = self.sample_inflected_word(PRENOMINAL_ADJECTIVES, gender, is_plural)
            french = f"{adjective[0]} {french}"
            english = f"{adjective[1]} {english}"
        if is_definite:
            return f"{'les' if is_plural else 'le' if gender == 'm' else 'la'} {french}", f"the {english}"
        return f"{'un' if gender == 'm' else 'une'} {french}", f"a {english}"

    def sample_subject(self) -> tuple[Pair, int, str]:
        """Returns a subject, its grammatical person (0 to 5) and its gender."""
        if self.sample_bool(0.7):
            french, english, person, genders = self.rng.choice(PRONOUNS)
            return (french, english), person, self.rng.choice(genders)
        gender = self.rng.choice("mf")
        is_plural = self.sample_bool(0.4)
        noun = self.sample_inflected_word(OCCUPATIONS, gender, is_plural)
        subject = self.sample_noun_phrase(noun, gender, is_plural, is_definite=True, allow_color=False)
        return subject, 5 if is_plural else 2, gender

    def sample_copular_predicate(self, person: int, gender: str, is_negated: bool) -> tuple[Pair, Pair]:
        """Returns a form of "to be", and its complement. Only the English verb includes the negation."""
        is_plural = person > 2
        french_verb, english_verb = TO_BE[person]
        complement = self.sample_inflected_word(PREDICATE_ADJECTIVES, gender, is_plural)
        if self.sample_bool(0.7):
            french, english = self.sample_inflected_word(OCCUPATIONS, gender, is_plural)
            complement = french, f"{english}s" if is_plural else f"a {english}"  # French uses no article here
        return (french_verb, f"{english_verb} not" if is_negated else english_verb), complement

    def sample_transitive_predicate(self, person: int, is_negated: bool) -> tuple[Pair, Pair]:
        """Returns a verb and its object. Only the English verb includes the negation."""
        french_stem, english_verb = self.rng.choice(list(VERBS.items()))
        if is_negated:
            english_verb = f"{'does' if person == 2 else 'do'} not {english_verb}"
        elif person == 2:
            english_verb += "s"
        french, gender, english = self.rng.choice(OBJECT_NOUNS)
        is_plural = self.sample_bool(0.3)
        is_definite = is_plural or is_negated or self.sample_bool(0.5)
        noun = pluralize_word(french, is_plural), english
        complement = self.sample_noun_phrase(noun, gender, is_plural, is_definite, allow_color=True)
        return (french_stem + ER_VERB_ENDINGS[person], english_verb), complement

    def sample_sentence(self) -> Pair:
        subject, person, gender = self.sample_subject()
        is_negated = self.sample_bool(0.3)
        if self.sample_bool(0.5):
            verb, complement = self.sample_copular_predicate(person, gender, is_negated)
        else:
            verb, complement = self.sample_transitive_predicate(person, is_negated)
        french_verb = f"ne {verb[0]} pas" if is_negated else verb[0]
        french = f"{subject[0]} {french_verb} {complement[0]}"
        english = f"{subject[1]} {verb[1]} {complement[1]}"
        if self.sample_bool(0.3):
            adverb = self.rng.choice(ADVERBS)
            french += f" {adverb[0]}"
            english += f" {adverb[1]}"
        french = re.sub(r"\b([jnl])[ea] (?=[aeéêi])", r"\1'", french)  # elision
        english = re.sub(r"\ba (?=[aeiou])", "an ", english)
        return f"{french[0].upper()}{french[1:]}.", f"{english[0].upper()}{english[1:]}."


def write_corpus(directory: Path, train_size: int = 6000, held_out_size: int = 200, seed: int = 1) -> None:
    """Writes train.tsv, valid.tsv and test.tsv. French sentences are unique; QUICKSTART_PAIR is in test.tsv."""
    grammar = Grammar(seed)
    pairs = dict([QUICKSTART_PAIR])
    while len(pairs) < train_size + 2 * held_out_size:
        pairs.setdefault(*grammar.sample_sentence())
    quickstart_line, *lines = (f"{french}\t{english}\n" for french, english in pairs.items())
    grammar.rng.shuffle(lines)
    splits = {
        "train": lines[:train_size],
        "valid": lines[train_size : train_size + held_out_size],
        "test": [quickstart_line, *lines[train_size + held_out_size :]],
    }
    directory.mkdir(parents=True, exist_ok=True)
    for split, split_lines in splits.items():
        (directory / f"{split}.tsv").write_text("".join(split_lines), encoding="utf-8")


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]))
