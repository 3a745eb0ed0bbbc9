"""Data augmentation for translation: BPE-dropout, and training on reversed pairs.

Random numbers come from torch's generator, which fairseq reseeds at each update, so a resumed run draws the same ones.
"""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel
from omegaconf import DictConfig
from torch import Tensor

from fairseq_plugin.nn.layout import convert_to_right_padding
from fairseq_plugin.text.tokenizers import SentencePieceTokenizer
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, PAD

BPE_DROPOUT_ROUNDS = 2  # the result of a split may be split again


def build_bpe_split_table(vocabulary: Vocabulary) -> Tensor:
    """Returns [vocab_size, 2]: the ids of the two pieces that each piece was merged from, or its own id and PAD."""
    piece_ids = vocabulary.ids

    def get_merge_rank(pieces: tuple[str, str]) -> int:
        """BPE assigns ids in merge order, and single characters exist before any merge."""
        return max(piece_ids[piece] if len(piece) > 1 else 0 for piece in pieces)

    split_table = [(token_id, PAD) for token_id in range(len(vocabulary))]
    for piece, token_id in piece_ids.items():
        splits = [
            (piece[:offset], piece[offset:])
            for offset in range(1, len(piece))
            if piece[:offset] in piece_ids and piece[offset:] in piece_ids
        ]
        if splits:
            left_piece, right_piece = min(splits, key=get_merge_rank)
            split_table[token_id] = piece_ids[left_piece], piece_ids[right_piece]
    return torch.tensor(split_table)


def _trim_padding(tokens: Tensor) -> Tensor:
    """Moves all padding to the right, and drops the columns that contain only padding."""
    max_length = int((tokens != PAD).sum(1).max())
    return convert_to_right_padding(tokens)[:, :max_length]


def apply_bpe_dropout(tokens: Tensor, split_table: Tensor, max_length: int, dropout_p: float) -> Tensor:
    """Splits each piece of `tokens` [batch, length] by `split_table`, with probability `dropout_p` in each round.

    A round that would make any row longer than `max_length` is skipped.
    """
    for _ in range(BPE_DROPOUT_ROUNDS):
        is_split = torch.rand(*tokens.shape, 1, device=tokens.device) < dropout_p
        unsplit_pairs = F.pad(tokens[..., None], (0, 1), value=PAD)  # [batch, length, 2]
        split_pairs = split_table.to(tokens.device)[tokens]
        split_tokens = _trim_padding(torch.where(is_split, split_pairs, unsplit_pairs).flatten(1))
        if split_tokens.shape[1] <= max_length:
            tokens = split_tokens
    return tokens


def swap_source_and_target(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Reverses each pair of two [batch, length] tensors with probability 0.5.

    No language token is needed: the model infers the direction from the language of the source.
    """
    max_length = max(source.shape[1], target.shape[1])
    source = F.pad(source, (0, max_length - source.shape[1]), value=PAD)
    target = F.pad(target, (0, max_length - target.shape[1]), value=PAD)
    is_swapped = torch.rand(len(source), 1, device=source.device) < 0.5
    return torch.where(is_swapped, target, source), torch.where(is_swapped, source, target)


def _replace_pairs(sample: dict[str, Any], source: Tensor, target: Tensor) -> dict[str, Any]:
    source, target = _trim_padding(source), _trim_padding(target)
    net_input = {
        **sample["net_input"],
        "src_tokens": source,
        "src_lengths": (source != PAD).sum(1),
        "prev_output_tokens": F.pad(target[:, :-1], (1, 0), value=EOS).masked_fill_(target == PAD, PAD),
    }
    return {**sample, "net_input": net_input, "target": target, "ntokens": int((target != PAD).sum())}


class PairAugmenter:
    """Applies --both-ways-epochs and --subword-dropout, from the task's `cfg`, to training batches."""

    def __init__(self, cfg: DictConfig, model: BaseFairseqModel) -> None:
        self.dropout_p = cfg.subword_dropout
        self.both_ways_epochs = cfg.both_ways_epochs
        self.max_source_length, self.max_target_length = model.max_positions()
        source_vocabulary, target_vocabulary = model.vocabularies.source, model.vocabularies.target
        if self.dropout_p and (cfg.load_alignments or type(source_vocabulary.tokenizer) is not SentencePieceTokenizer):
            raise InputError(
                f"--subword-dropout {self.dropout_p} requires a BPE vocabulary learned by fairseq-plugin prepare, "
                "and is incompatible with --load-alignments"
            )
        is_directional = model.inference_config.has_language_tokens() or cfg.lang_pairs or cfg.load_alignments
        if self.both_ways_epochs and (is_directional or not source_vocabulary.is_equivalent_to(target_vocabulary)):
            raise InputError(
                f"--both-ways-epochs {self.both_ways_epochs} requires a single direction and a joint vocabulary, "
                "and is incompatible with --load-alignments"
            )
        if self.dropout_p:
            self.source_split_table = build_bpe_split_table(source_vocabulary)
            self.target_split_table = build_bpe_split_table(target_vocabulary)

    def augment_batch(self, sample: dict[str, Any], epoch: int) -> dict[str, Any]:
        """Returns an augmented copy of a fairseq batch, or `sample` itself if nothing applies in `epoch`."""
        swaps_pairs = epoch <= self.both_ways_epochs
        if not (swaps_pairs or self.dropout_p):
            return sample
        source, target = sample["net_input"]["src_tokens"], sample["target"]
        if swaps_pairs:
            source, target = swap_source_and_target(source, target)
        if self.dropout_p:
            source = apply_bpe_dropout(source, self.source_split_table, self.max_source_length, self.dropout_p)
            target = apply_bpe_dropout(target, self.target_split_table, self.max_target_length, self.dropout_p)
        return _replace_pairs(sample, source, target)
