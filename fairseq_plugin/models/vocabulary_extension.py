"""The embedding rows of tokens that were appended to a checkpoint's vocabulary: their initial values, and training."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_plugin.checkpoint.files import read_checkpoint
from fairseq_plugin.models.config import ModelOptions
from fairseq_plugin.nn.trainable_rows import attach_trainable_rows
from fairseq_plugin.optim.optimizers import tag_new_rows
from fairseq_plugin.text.vocabulary import Vocabularies, Vocabulary, is_text_symbol
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import UNK

logger = logging.getLogger(__name__)

# Matches the parameters whose first dimension is the vocabulary.
VOCABULARY_WEIGHT_PATTERN = re.compile(r"(\w*coder|lm_head)\.(embed_tokens|output)\.(weight|bias)")
RANDOM_ROW_COUNT = 3


def select_vocabulary(name: str, vocabularies: Vocabularies) -> Vocabulary:
    """Returns the vocabulary of the module or parameter `name`."""
    return vocabularies.target if vocabularies.target and name.startswith("decoder") else vocabularies.source


def extend_rows(parent_weight: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Returns `parent_weight` [V_parent, ...] with a row for each further symbol of `vocabulary`.

    A new character starts as the mean of <unk>, which stood for it, and of a few random old rows, which distinguish it
    from the other new characters. A new subword starts as the mean of its characters. The logit of a mean of old rows
    never exceeds the highest old logit, so the model's most probable token is unchanged.
    """
    parent_size = len(parent_weight)
    text_ids = torch.tensor([index for index in range(parent_size) if is_text_symbol(vocabulary.symbols[index])])
    shape = len(vocabulary) - parent_size, RANDOM_ROW_COUNT
    random_ids = text_ids[torch.randint(len(text_ids), shape, generator=torch.Generator().manual_seed(1))]
    new_rows = (parent_weight[random_ids].float().sum(1) + parent_weight[UNK]) / (RANDOM_ROW_COUNT + 1)
    weight = torch.cat([parent_weight, new_rows.to(parent_weight.dtype)])
    for token_id in range(parent_size, len(vocabulary)):
        characters = vocabulary.symbols[token_id].removeprefix("##").removeprefix("▁")
        character_ids = [vocabulary.ids[character] for character in characters if character in vocabulary.ids]
        if any(parent_size <= character_id < token_id for character_id in character_ids):
            weight[token_id] = weight[character_ids].mean(0)
    return weight


def extend_checkpoint(
    state_dict: dict[str, Any], saved: Vocabularies, vocabularies: Vocabularies, network: nn.Module
) -> None:
    """Grows a checkpoint's `state_dict` and its vocabularies, `saved`, in place to the longer `vocabularies`."""
    for name, parameter in network.named_parameters(remove_duplicate=False):
        if VOCABULARY_WEIGHT_PATTERN.fullmatch(name) and name in state_dict:
            if not parameter.requires_grad:
                raise InputError(
                    "the data adds tokens to the checkpoint's vocabulary, and the embeddings are frozen; "
                    "pass the checkpoint as --init-from, which trains the new rows"
                )
            state_dict[name] = extend_rows(state_dict[name], select_vocabulary(name, vocabularies))
    logger.warning("the data adds tokens to the checkpoint's vocabulary; their embeddings are untrained")
    saved.source = saved.source.with_symbols(vocabularies.source.symbols, vocabularies.source.tokenizer)
    if saved.target and vocabularies.target:
        saved.target = saved.target.with_symbols(vocabularies.target.symbols, vocabularies.target.tokenizer)


def _iterate_extended_weights(
    network: nn.Module, vocabularies: Vocabularies, init_from: str
) -> Iterator[tuple[str, Tensor, int]]:
    """Yields each name of a parameter with rows that the checkpoint `init_from` lacks, its value and their count."""
    parent_vocabularies = Vocabularies.from_state(read_checkpoint(init_from).metadata.vocabularies)
    for name, weight in list(network.named_parameters(remove_duplicate=False)):
        if VOCABULARY_WEIGHT_PATTERN.fullmatch(name):
            parent_vocabulary = select_vocabulary(name, parent_vocabularies)
            if select_vocabulary(name, vocabularies).is_extension_of(parent_vocabulary):
                yield name, weight, len(weight) - len(parent_vocabulary)


def configure_new_rows(network: nn.Module, vocabularies: Vocabularies, options: ModelOptions) -> bool:
    """Makes the rows that --init-from lacks trainable, at a higher learning rate than the inherited weights.

    Returns whether any of them are in a frozen matrix.
    """
    if not options.get("init_from"):
        return False
    unfrozen_rows: dict[Tensor, nn.Parameter] = {}  # tied modules share their rows
    for name, weight, row_count in _iterate_extended_weights(network, vocabularies, options["init_from"]):
        if not weight.requires_grad:
            if weight not in unfrozen_rows:
                unfrozen_rows[weight] = nn.Parameter(weight.detach()[-row_count:].clone())
                logger.info("%s: training the %s new rows", name, f"{row_count:,}")
            module_name, _, parameter_name = name.rpartition(".")
            attach_trainable_rows(network.get_submodule(module_name), parameter_name, unfrozen_rows[weight])
        if not options.get("lora_rank"):  # LoRA's learning rate is already that high
            tag_new_rows(unfrozen_rows.get(weight, weight), row_count)
    return bool(unfrozen_rows)
