"""Times `classify` against transformers and ONNX Runtime, with the same weights.

CHECKPOINT is a fine-tuned BERT, as from finetune_bert.sh. TSV has a header, then a sentence and a label per line.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from harness import (
    build_job_command,
    parse_inference_seconds,
    parse_job_report,
    print_table,
    quote_path,
    run_command,
    run_interleaved,
)

CORE_COUNT = len(os.sched_getaffinity(0))
ONNX_RUNTIME_CONFIGS = [
    *({"worker_count": CORE_COUNT, "thread_count": 1, "batch_size": batch_size} for batch_size in (1, 8, 32)),
    {"worker_count": 1, "thread_count": CORE_COUNT, "batch_size": 16},
]


def export_int8_graph(directory: str) -> None:
    """Writes int8.onnx by ONNX Runtime's recipe for BERT: fuse attention and layer norms, then quantize dynamically."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(directory, attn_implementation="eager")
    input_names = ["input_ids", "attention_mask"]
    input_ids = torch.tensor([[5, 6, 7], [5, 6, 0]])
    inputs = input_ids, (input_ids > 0).long()
    dynamic_axes = dict.fromkeys(input_names, {0: "sentences", 1: "tokens"})
    fp32_path = f"{directory}/fp32.onnx"
    torch.onnx.export(model, inputs, fp32_path, input_names=input_names, dynamic_axes=dynamic_axes, dynamo=False)
    fused_model = optimize_model(fp32_path)
    print({name: count for name, count in fused_model.get_fused_operator_statistics().items() if count})
    fused_model.save_model_to_file(fp32_path)
    quantize_dynamic(fp32_path, f"{directory}/int8.onnx", per_channel=True, extra_options={"DefaultTensorType": 1})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("tsv")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [line.split("\t") for line in Path(args.tsv).read_text("utf-8").splitlines()[1:]]
    with tempfile.TemporaryDirectory() as temp_directory:
        input_path = Path(temp_directory, "sentences.txt")
        input_path.write_text("".join(f"{sentence}\n" for sentence, _ in rows), "utf-8")
        export_path = f"{temp_directory}/bert"
        run_command(f"fairseq-plugin export {quote_path(args.checkpoint)} --format huggingface --output {export_path}")
        # Export in a subprocess, because later children would inherit this process's peak memory.
        export_log = run_command(f"python {quote_path(__file__)} --graph {export_path}").output
        print("Fused:", *(line for line in export_log.splitlines() if line.startswith("{")))
        onnx_commands = [
            build_job_command("onnx_runtime", export_path, input_path, **config) for config in ONNX_RUNTIME_CONFIGS
        ]
        commands = {
            "transformers, sorted": build_job_command("transformers", export_path, input_path, batch_size=32),
            "ONNX Runtime int8": min(onnx_commands, key=lambda command: parse_inference_seconds(run_command(command))),
            "classify": build_job_command("plugin", args.checkpoint, input_path, method="classify"),
            "classify --fast": build_job_command("plugin", args.checkpoint, input_path, method="classify", fast=True),
        }
        results = run_interleaved(commands, args.rounds)
    print_table("Classifying", results, parse_inference_seconds, "s", list(commands)[:3])
    for name, runs in results.items():
        predictions = parse_job_report(runs[0])["outputs"]
        correct_count = sum(prediction == label for prediction, (_, label) in zip(predictions, rows, strict=True))
        print(f"{name}: {correct_count} of {len(rows)} correct")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--graph"]:
        export_int8_graph(sys.argv[2])
    else:
        main()
