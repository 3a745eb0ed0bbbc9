import pytest
import torch
from support import build_random_batch, randomize_parameters
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from fairseq_plugin.nn.baselines.elmo import Elmo
from fairseq_plugin.nn.families import NETWORK_CLASSES
from fairseq_plugin.utils.symbols import EOS, PAD

OPTIONS = {"layers": 2, "embed_dim": 16, "hidden_size": 24, "order": 4, "ffn_embed_dim": 24, "attention_heads": 2}
LANGUAGE_MODEL_FAMILIES = ["nnlm", "rnn_lm", "lstm_lm", "transformer_lm"]


def build_network(family, **options):
    vocabulary_sizes = [50, 50] if family == "lstm_translator" else [50]
    return NETWORK_CLASSES[family]({**OPTIONS, **options}, *vocabulary_sizes)


@torch.no_grad()
@pytest.mark.parametrize("left_pad", [False, True])
def test_lstm_encoder_matches_torch_bidirectional_lstm(left_pad):
    encoder = randomize_parameters(build_network("lstm_translator")).encoder
    reference = torch.nn.LSTM(16, 12, 2, batch_first=True, bidirectional=True)
    for name, parameter in reference.named_parameters():
        layer = encoder.layers[int(name.removesuffix("_reverse")[-1])]
        lstm = layer.leftward if name.endswith("_reverse") else layer.rightward
        parameter.copy_(getattr(lstm, name.removesuffix("_reverse")[:-1] + "0"))
    lengths = [4, 9, 2]
    tokens = build_random_batch(lengths)
    packed = pack_padded_sequence(encoder.embed_tokens(tokens) * 4, lengths, batch_first=True, enforce_sorted=False)
    expected = pad_packed_sequence(reference(packed)[0], batch_first=True)[0][tokens != PAD]
    hidden_states = encoder.encode(build_random_batch(lengths, left_pad=left_pad)).hidden_states
    torch.testing.assert_close(hidden_states[: sum(lengths)], expected, atol=1e-5, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "attention"),
    [("lstm_translator", True), ("lstm_translator", False), *((family, False) for family in LANGUAGE_MODEL_FAMILIES)],
)
def test_incremental_decoding_matches_full_pass_under_beam_reordering_and_sequence_selection(family, attention):
    torch.manual_seed(0)
    model = randomize_parameters(build_network(family, attention=attention))
    encode_source = model.encoder.encode if family == "lstm_translator" else lambda source: None
    source = build_random_batch([5, 9, 2], left_pad=True)
    prefixes = torch.full((3, 1, 1), EOS)  # [B, K, T]
    cache = model.decoder.init_cache(encode_source(source), 3, beam_size=2)
    for step in range(12):
        encoder_output = encode_source(source.repeat_interleave(prefixes.shape[1], 0))
        hidden_states, layout = model.decoder.decode(prefixes.flatten(0, 1), encoder_output)
        actual = model.decoder.decode_step(prefixes[..., -1].flatten(), cache)
        torch.testing.assert_close(actual, layout.unpack_with_zeros(hidden_states)[:, -1], atol=1e-5, rtol=0)
        parents = torch.randint(prefixes.shape[1], (len(source), 2))
        next_tokens = torch.randint(4, 50, (len(source), 2, 1))
        prefixes = torch.cat([prefixes[torch.arange(len(source))[:, None], parents], next_tokens], 2)
        cache.reorder_beams(parents)
        if step == 5:
            indices = torch.tensor([2, 0])
            cache.select_sequences(indices)
            source = source[indices]
            prefixes = prefixes[indices]


@pytest.mark.parametrize("family", ["lstm_translator", *LANGUAGE_MODEL_FAMILIES, "elmo"])
def test_all_baseline_parameters_receive_gradients(family):
    model = build_network(family, decoder_embed_dim=16, attention=True)
    tokens = build_random_batch([5, 3])
    inputs = (tokens, tokens, tokens) if family == "lstm_translator" else (tokens, tokens)
    model.compute_loss(*inputs, 0.1).smoothed_loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.any(), name


@torch.no_grad()
def test_elmo_loss_averages_directions_and_features_sum_layers():
    model = randomize_parameters(Elmo({"layers": 2, "decoder_embed_dim": 16}, 50))
    sentences = [[EOS, 7, 8, 9, 10, EOS], [EOS, 11, EOS]]
    batch = pad_sequence([torch.tensor(sentence) for sentence in sentences], batch_first=True, padding_value=PAD)

    def compute_nll(decoder, sentence):
        logits = decoder.output(decoder.decode(torch.tensor([sentence[:-1]]))[0])
        return torch.nn.functional.cross_entropy(logits, torch.tensor(sentence[1:]), reduction="sum")

    forward_nll = sum(compute_nll(model.decoder, sentence) for sentence in sentences)
    backward_nll = sum(compute_nll(model.backward_decoder, sentence[::-1]) for sentence in sentences)
    target = batch[:, 1:]
    actual_nll = model.compute_loss(batch[:, :-1].masked_fill(target == PAD, PAD), target).nll
    torch.testing.assert_close(actual_nll, (forward_nll + backward_nll) / 2)

    def sum_layer_outputs(stack, sentence):
        embeddings = stack.embed_tokens(torch.tensor(sentence))
        first_output = stack.layers[0](embeddings * 4)[0]
        return embeddings + first_output + stack.layers[1](first_output)[0]

    expected = []
    for sentence in sentences:
        forward_features = sum_layer_outputs(model.decoder, sentence)
        backward_features = sum_layer_outputs(model.backward_decoder, sentence[::-1]).flip(0)
        expected.append(torch.cat([forward_features, backward_features], 1))
    torch.testing.assert_close(model.extract_features(batch).hidden_states[:9], torch.cat(expected), atol=1e-5, rtol=0)
