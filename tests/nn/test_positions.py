import math

import pytest
import torch

from fairseq_plugin.nn.transformer.positions import build_sinusoidal_table


@pytest.mark.parametrize(("literal_formulas", "base", "cosine_shift"), [(False, 10000, 0), (True, 1000, 1)])
def test_sinusoidal_table_matches_formula(literal_formulas, base, cosine_shift):
    table = build_sinusoidal_table(1024, 512, literal_formulas)
    for position in (0, 1, 5, 77, 1023):
        for i in range(256):
            expected_sin = math.sin(position / base ** (2 * i / 512))
            expected_cos = math.cos(position / base ** ((2 * i + cosine_shift) / 512))
            assert table[position, 2 * i] == pytest.approx(expected_sin, abs=1e-6)
            assert table[position, 2 * i + 1] == pytest.approx(expected_cos, abs=1e-6)


@pytest.mark.parametrize("literal_formulas", [False, True])
def test_position_offset_is_rotation_only_when_sine_and_cosine_frequencies_match(literal_formulas):
    table = build_sinusoidal_table(200, 64, literal_formulas)
    sin, cos = table[:, 0::2], table[:, 1::2]
    k = 37
    is_rotation = torch.allclose(sin[k:], sin[:-k] * cos[k] + cos[:-k] * sin[k], atol=1e-5, rtol=0)
    is_rotation &= torch.allclose(cos[k:], cos[:-k] * cos[k] - sin[:-k] * sin[k], atol=1e-5, rtol=0)
    assert is_rotation != literal_formulas
