"""BLEU, chrF and paired bootstrap significance tests, computed by sacreBLEU."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import cast

from sacrebleu import BLEU, CHRF
from sacrebleu.significance import PairedTest, Result

from fairseq_plugin.evaluation.metrics import Metrics
from fairseq_plugin.text.languages import get_base_language
from fairseq_plugin.utils.errors import InputError

# sacreBLEU's default tokenizer splits at spaces, which these languages do not write.
BLEU_TOKENIZERS = {"zh": "zh", "yue": "zh", **dict.fromkeys(("ja", "th", "lo", "km", "my", "bo"), "char")}


def build_bleu(language: str | None, tokenizer: str | None = None, lowercase: bool = False) -> BLEU:
    """Returns sacreBLEU's BLEU metric. `tokenizer` defaults to one that suits the target `language`."""
    tokenizer = tokenizer or BLEU_TOKENIZERS.get(get_base_language(language or ""), "13a")
    if tokenizer not in BLEU.TOKENIZERS:
        raise InputError(f"--sacrebleu-tokenizer must be one of {', '.join(BLEU.TOKENIZERS)}, got {tokenizer!r}")
    try:
        return BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
    except (ImportError, RuntimeError, OSError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"--sacrebleu-tokenizer {tokenizer} failed to initialize: {reason}") from None


def score_systems(
    system_outputs: Sequence[Sequence[str]], references_per_line: Sequence[Sequence[str]], bleu: BLEU
) -> list[Metrics]:
    """Returns each system's BLEU and chrF. Several systems get a paired bootstrap test, with the first as baseline.

    Lines may differ in their number of references. A blank reference counts only if the line has no other.
    """
    non_blank_references = (list(filter(str.strip, texts)) or texts[:1] for texts in references_per_line)
    references = list(zip_longest(*non_blank_references))  # sacreBLEU skips None
    metrics = {"bleu": bleu, "chrf": CHRF()}
    if len(system_outputs) == 1:
        scores = {name: metric.corpus_score(system_outputs[0], references).score for name, metric in metrics.items()}
        signatures = {name: str(metric.get_signature()) for name, metric in metrics.items()}
        return [{"bleu": scores["bleu"], "chrf": scores["chrf"], "signatures": signatures}]

    named_outputs = [(str(index), output) for index, output in enumerate(system_outputs)]
    signature_by_title, results_by_title = PairedTest(named_outputs, metrics, references, test_type="bs")()
    titles = dict(zip(metrics, signature_by_title, strict=True))  # sacreBLEU's names, such as chrF2

    def get_result(name: str, index: int) -> Result:
        return cast(Result, results_by_title[titles[name]][index])

    def get_system_metrics(index: int) -> Metrics:
        results = {name: get_result(name, index) for name in titles}
        return {
            "bleu": results["bleu"].score,
            "chrf": results["chrf"].score,
            "intervals": {name: float(cast(float, result.ci)) for name, result in results.items()},
            "p_values": {
                # sacreBLEU counts only the resampled differences above the real one, so a tie would get the minimum.
                name: 1.0 if result.score == get_result(name, 0).score else result.p_value
                for name, result in results.items()
                if result.p_value is not None
            },
            "signatures": {name: str(signature_by_title[title]) for name, title in titles.items()},
        }

    return [get_system_metrics(index) for index in range(len(system_outputs))]
