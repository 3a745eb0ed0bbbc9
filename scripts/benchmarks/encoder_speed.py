"""Times `tag` or `embed` against transformers on a pretrained model, and compares outputs with transformers in fp32."""

import argparse
import tempfile
from functools import partial

import numpy as np
from harness import (
    build_job_command,
    parse_inference_seconds,
    parse_job_report,
    print_table,
    quote_path,
    run_command,
    run_interleaved,
)


def format_embedding_agreement(actual: list[list[float]], expected: list[list[float]]) -> str:
    """Both hold L2-normalized vectors, so the dot product is the cosine similarity."""
    return f"mean cosine {np.mean(np.sum(np.multiply(actual, expected), 1)):.4f}"


def format_tag_agreement(actual: list[list[str]], expected: list[list[str]]) -> str:
    matches = [
        actual_tag == expected_tag
        for actual_tags, expected_tags in zip(actual, expected, strict=True)
        for actual_tag, expected_tag in zip(actual_tags, expected_tags, strict=False)
    ]
    return f"{np.mean(matches):.2%} of the tags"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["tag", "embed"])
    parser.add_argument("model", help="such as dslim/bert-base-NER or sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("text", help="path of the input lines")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    build_transformers_command = partial(build_job_command, "transformers", args.model, args.text, method=args.method)
    batch_size = min(
        (16, 64), key=lambda size: parse_inference_seconds(run_command(build_transformers_command(batch_size=size)))
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint = f"{temp_directory}/model.pt"
        run_command(f"fairseq-plugin import {quote_path(args.model)} --output {checkpoint}")
        commands = {
            "transformers": build_transformers_command(batch_size=batch_size),
            "transformers bf16": build_transformers_command(batch_size=batch_size, dtype="bfloat16"),
            args.method: build_job_command("plugin", checkpoint, args.text, method=args.method),
            f"{args.method} --fast": build_job_command("plugin", checkpoint, args.text, method=args.method, fast=True),
        }
        results = run_interleaved(commands, args.rounds)
    title = f"{args.model}, in batches of {batch_size} for transformers"
    print_table(title, results, parse_inference_seconds, "s", list(commands)[:2])
    outputs = {name: parse_job_report(runs[0])["outputs"] for name, runs in results.items()}
    format_agreement = format_embedding_agreement if args.method == "embed" else format_tag_agreement
    for name, actual in outputs.items():
        print(f"{name}: {format_agreement(actual, outputs['transformers'])}")


if __name__ == "__main__":
    main()
