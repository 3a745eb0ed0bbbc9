import pytest
import torch
import torch.nn.functional as F
from support import randomize_parameters

from fairseq_plugin.nn.baselines.word2vec import Word2Vec


def compute_reference_loss(input_embedding, output_embedding, words, lines, negatives, is_cbow, window=3, negative=5):
    """Computes the negative-sampling loss one pair at a time."""
    loss = 0
    for block, line_ids, negative_ids in zip(words, lines, negatives, strict=True):
        for i, word in enumerate(block):
            context = [
                (block[j], (window + 1 - abs(i - j)) / window)
                for j in range(len(block))
                if 0 < abs(i - j) <= window and line_ids[i] == line_ids[j]
            ]
            pairs = [(input_embedding[word], context_word, weight) for context_word, weight in context]
            if is_cbow and context:
                weighted_sum = sum(weight * input_embedding[context_word] for context_word, weight in context)
                pairs = [(weighted_sum / sum(weight for _, weight in context), word, 1)]
            for hidden, positive_id, weight in pairs:
                positive_term = F.logsigmoid(hidden @ output_embedding[positive_id])
                negative_term = negative * F.logsigmoid(-output_embedding[negative_ids] @ hidden).mean()
                loss -= weight * (positive_term + negative_term)
    return loss


@pytest.mark.parametrize("is_cbow", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_word2vec_loss_and_gradients_match_pairwise_reference(is_cbow, is_sparse):
    torch.manual_seed(0)
    model = randomize_parameters(Word2Vec({"embed_dim": 20, "window": 3}, 40))
    batch = torch.randint(20, (3, 10)), (torch.rand(3, 10) < 0.3).cumsum(1), torch.randint(30, (3, 4))
    embeddings = list(model.parameters())
    actual = model.compute_loss(*batch, is_cbow, is_sparse)
    expected = compute_reference_loss(*embeddings, *batch, is_cbow)
    torch.testing.assert_close(actual, expected)
    gradients = torch.autograd.grad(actual * 2, embeddings)
    assert [gradient.is_sparse for gradient in gradients] == [is_sparse, is_sparse]
    dense_gradients = [gradient.to_dense() for gradient in gradients]
    torch.testing.assert_close(dense_gradients, torch.autograd.grad(expected * 2, embeddings))


@pytest.mark.parametrize(("embed_dim", "window", "thread_count"), [(16, 1, 1), (20, 3, 2), (33, 40, 3), (100, 5, 8)])
def test_cbow_kernel_matches_pairwise_reference(monkeypatch, embed_dim, window, thread_count):
    monkeypatch.setattr("fairseq_plugin.nn.baselines.word2vec._compute_loss_with_matmul", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    torch.manual_seed(0)
    model = randomize_parameters(Word2Vec({"embed_dim": embed_dim, "window": window}, 40))
    batch = torch.randint(10, 40, (3, 32)), (torch.rand(3, 32) < 0.2).cumsum(1), torch.randint(5, 40, (3, 16))
    embeddings = list(model.parameters())
    actual = model.compute_loss(*batch, is_cbow=True)
    expected = compute_reference_loss(*embeddings, *batch, is_cbow=True, window=window)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, embeddings) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
