"""Top-k selection over the beams and the vocabulary of each sequence."""

import torch
from torch import Tensor

GROUP_COUNT = 128
MAX_DIRECT_TOPK_SIZE = 1 << 16  # in elements


def find_top_candidates(log_probs: Tensor, cumulative_log_probs: Tensor, candidate_count: int) -> tuple[Tensor, Tensor]:
    """Returns the largest cumulative_log_probs[b, k] + log_probs[b, k, v] for each b, and their indices k·V + v.

    Both results are [B, candidate_count], best first. topk is slow and amax is fast, so a large input is first reduced
    to the `candidate_count` groups with the largest maxima, which must contain the result. Token v is in group
    v mod GROUP_COUNT, so that amax compares whole SIMD vectors.
    """
    _, beam_size, vocabulary_size = log_probs.shape
    if log_probs.numel() <= MAX_DIRECT_TOPK_SIZE or vocabulary_size < 4 * GROUP_COUNT or candidate_count > GROUP_COUNT:
        scores = (log_probs + cumulative_log_probs[..., None]).flatten(1)
        return scores.topk(min(candidate_count, beam_size * vocabulary_size))
    remainder = vocabulary_size % GROUP_COUNT
    maxima = log_probs[..., : vocabulary_size - remainder].unflatten(2, (-1, GROUP_COUNT)).amax(2)
    if remainder:
        maxima[..., :remainder].clamp_(min=log_probs[..., -remainder:])
    top_groups = (maxima + cumulative_log_probs[..., None]).flatten(1).topk(candidate_count, sorted=False).indices

    beam_indices = top_groups // GROUP_COUNT
    token_offsets = torch.arange(0, vocabulary_size, GROUP_COUNT, device=top_groups.device)
    token_ids = (top_groups % GROUP_COUNT)[..., None] + token_offsets
    flat_indices = ((beam_indices * vocabulary_size)[..., None] + token_ids.clamp(max=vocabulary_size - 1)).flatten(1)
    token_log_probs = log_probs.flatten(1).gather(1, flat_indices).view_as(token_ids)
    scores = token_log_probs + cumulative_log_probs.gather(1, beam_indices)[..., None]
    if remainder:
        scores[..., -1].masked_fill_(token_ids[..., -1] >= vocabulary_size, -torch.inf)
    top_scores, top_positions = scores.flatten(1).topk(candidate_count)
    return top_scores, flat_indices.gather(1, top_positions)
