"""IOB entity tags: B-X begins an entity of type X, I-X continues it, and O is outside any entity."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE_TAG = "O"
# BIOES and BILOU also tag an entity's last word (E, L) and a single-word entity (S, U).
_ENTITY_TAG_PATTERN = re.compile(r"[BIESLU]-.+")


class Entity(NamedTuple):
    type: str
    start: int  # word index
    end: int  # exclusive


def is_entity_tag(tag: str) -> bool:
    return tag == OUTSIDE_TAG or bool(_ENTITY_TAG_PATTERN.fullmatch(tag))


def are_entity_tags(tags: Iterable[str]) -> bool:
    return all(map(is_entity_tag, tags))


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Decodes one tag per word into entities, by the rules of the CoNLL evaluation script.

    An I-X that continues no entity begins one, as in IOB1.
    """
    entities: list[Entity] = []
    for index, tag in enumerate(tags):
        if index and continues_entity(tags[index - 1], tag):
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif tag != OUTSIDE_TAG:
            entities.append(Entity(tag[2:], index, index + 1))
    return entities


def continues_entity(previous_tag: str, tag: str) -> bool:
    """Whether `tag` extends the entity of the word before it, whose tag is `previous_tag`."""
    return previous_tag[0] in "BI" and tag[0] in "IEL" and tag[2:] == previous_tag[2:]


def convert_to_iob2(tags: Sequence[str]) -> list[str]:
    """Converts IOB1, BIOES or BILOU tags to IOB2, in which every entity begins with B-X."""
    iob2_tags = [OUTSIDE_TAG] * len(tags)
    for entity_type, start, end in find_entities(tags):
        iob2_tags[start:end] = [f"B-{entity_type}"] + [f"I-{entity_type}"] * (end - start - 1)
    return iob2_tags


def get_accepted_tags(labels: Sequence[str]) -> list[str]:
    """Returns the tags allowed in the test file of a tagger with these `labels`.

    The reader converts entity tags to IOB2, whichever scheme the model uses.
    """
    if not are_entity_tags(labels):
        return list(labels)
    return [OUTSIDE_TAG, *{f"{prefix}-{label[2:]}" for label in labels if label != OUTSIDE_TAG for prefix in "BI"}]
