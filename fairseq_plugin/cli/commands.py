"""The subcommands that print one result for each line. Imports are lazy, so that argument errors appear at once."""

from argparse import Namespace
from typing import TYPE_CHECKING

from fairseq_plugin.cli.runner import DEFAULT_DIRECTION, collect_method_options, load_model, print_results
from fairseq_plugin.utils.output import format_json

if TYPE_CHECKING:
    from fairseq_plugin.pipelines.embedding import Embedding
    from fairseq_plugin.pipelines.language_model import Score
    from fairseq_plugin.pipelines.lines import Progress, RankedWords


def run_fill_mask(args: Namespace) -> None:
    def format_rankings(rankings: list[RankedWords]) -> str:
        return "\t".join(map(_format_ranking, rankings))

    print_results(args, load_model(args).fill_mask, str if args.top is None else format_rankings, top=args.top)


def run_classify(args: Namespace) -> None:
    from fairseq_plugin.pipelines.classification import format_score, get_top_label, select_labels, validate_threshold

    if args.threshold is not None:
        validate_threshold(args.threshold)
    model = load_model(args, DEFAULT_DIRECTION)
    options = collect_method_options(model, model.classify, args, ["threshold"])
    is_multilabel = model.vocabularies.is_multilabel

    def format_probabilities(probabilities: dict[str, float]) -> str:
        labels = select_labels(probabilities, **options) if is_multilabel else [get_top_label(probabilities)]
        return "\t".join(f"{label}\t{probabilities[label]:.4f}" for label in labels if label)

    if args.probability:
        print_results(args, model.probabilities, format_probabilities)
    elif is_multilabel:
        print_results(args, model.classify, "\t".join, **options)
    else:
        print_results(args, model.classify, format_score if model.vocabularies.is_regressor else str)


def run_tag(args: Namespace) -> None:
    print_results(args, load_model(args, DEFAULT_DIRECTION).tag, format_json if args.json else " ".join, json=args.json)


def run_embed(args: Namespace) -> None:
    from fairseq_plugin.text.normalization import normalize_text

    embed = load_model(args, DEFAULT_DIRECTION).embed

    def embed_chunk(lines: list[str], batch_size: int | None, progress: Progress) -> list[str]:
        """A blank line prints as a blank line, as in every subcommand, and not as its zero vector."""
        results = zip(lines, embed(lines, args.words, batch_size, progress), strict=True)
        return [_format_embedding(embedding) if normalize_text(line) else "" for line, embedding in results]

    print_results(args, embed_chunk)


def run_score(args: Namespace) -> None:
    model = load_model(args)
    options = collect_method_options(model, model.score, args, ["source_lang", "target_lang"])
    print_results(args, model.score, _format_log_prob, **options)


def run_next_word(args: Namespace) -> None:
    print_results(args, load_model(args).next_word, _format_ranking, top=args.top)


def run_similar(args: Namespace) -> None:
    print_results(args, load_model(args).similar, _format_ranking, top=args.top)


def _format_embedding(embedding: Embedding) -> str:
    rows = embedding.tolist() if embedding.ndim == 2 else [embedding.tolist()]
    return "\t".join(" ".join(["%.6g"] * len(row)) % tuple(row) for row in rows)


def _format_log_prob(score: Score) -> str:
    return f"{score:.4f}\t{score.unknown_words}" if score.tokens else ""


def _format_ranking(ranking: RankedWords) -> str:
    return "\t".join(f"{word}\t{score:.4g}" for word, score in ranking)
