"""Matching a user's language code to those of a model."""

import pytest

from fairseq_plugin.convert.huggingface.language_codes import M2M_LANGUAGE_CODES, NLLB_LANGUAGE_CODES
from fairseq_plugin.text.languages import is_single_language, match_language_codes

NLLB = " ".join(NLLB_LANGUAGE_CODES)
M2M_100 = " ".join(M2M_LANGUAGE_CODES["m2m100"])


@pytest.mark.parametrize(
    ("candidates", "expected_matches"),
    [
        ("por pob", {"pt-BR": "pob", "pt_br": "pob", "pt": "por", "pt-PT": "por", "pob": "pob"}),
        ("pt pt_br pt_BR pt_PT", {"pt-BR": "pt_BR", "PT-br": "pt_BR", "pt_br": "pt_br", "por": "pt", "pt-AO": "pt_PT"}),
        ("cmn cmn_Hans cmn_Hant yue", {"zh": "cmn_Hans", "zh-TW": "cmn_Hant", "cmn": "cmn"}),
        ("srp_Cyrl srp_Latn", {"sr": "srp_Cyrl", "sr-Latn": "srp_Latn", "sr-Latn-RS": "srp_Latn"}),
        ("zho_Hans yue", {"zh-CN": "zho_Hans", "zh-TW": "", "zh-Hant": ""}),
        ("zho", {"zh": "zho", "zh-Hant": "zho", "en": ""}),
        ("ind ary nno", {"ms": "", "ar": "", "no": ""}),
        ("source target", {"Source": "source", "fr": ""}),
        (NLLB, {"tl": "tgl_Latn", "fil": "tgl_Latn", "no": "nob_Latn", "nn": "nno_Latn", "ps": "pbt_Arab"}),
        (NLLB, {"tw": "twi_Latn", "ak": "aka_Latn", "fa": "pes_Arab", "fa-AF": "prs_Arab", "ar": "arb_Arab"}),
        (NLLB, {"sr": "srp_Cyrl", "sr-Latn": "", "ko-KR": "kor_Hang", "zh-HK": "zho_Hant", "iw": "heb_Hebr"}),
        (NLLB, {"qu": "quy_Latn", "pt-BR": "por_Latn", "FR": "fra_Latn", "fre": "fra_Latn"}),
        (M2M_100, {"nb": "no", "fil": "tl", "nso": "ns", "fra_Latn": "fr"}),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else next(iter(value)),
)
def test_match_language_codes(candidates, expected_matches):
    for ordered_candidates in (candidates.split(), candidates.split()[::-1]):
        matches = {code: " ".join(match_language_codes(code, ordered_candidates)) for code in expected_matches}
        assert matches == expected_matches


def test_every_m2m_100_code_selects_one_nllb_language():
    unmatched_codes = [code for code in M2M_100.split() if len(match_language_codes(code, NLLB_LANGUAGE_CODES)) != 1]
    assert unmatched_codes == ["br", "fy"]  # NLLB has neither Breton nor Frisian


def test_is_single_language_excludes_groups():
    assert all(map(is_single_language, "fr zho eng jap pt_BR cmn_Hans".split()))
    assert not any(map(is_single_language, ["", *"gmw roa mul ROMANCE NORTH_EU en+fr cat_oci_spa source".split()]))
