#!/usr/bin/env bash
# Usage: back_translation.sh CORPUS SOURCE TARGET
# Augments a small parallel corpus by back-translating monolingual target-language text.
# The directory CORPUS holds train, valid and test files in .SOURCE and .TARGET, and monolingual text in extra.TARGET.
source "$(dirname "$0")/common.sh"
source_lang=$2
target_lang=$3
root_dir=$RUN
held_out_flags=(--valid "$CORPUS/valid" --test "$CORPUS/test")

RUN=$root_dir/backwards
prepare_data translation -s "$target_lang" -t "$source_lang" --train "$CORPUS/train" "${held_out_flags[@]}"
train_model notes_translation notes_transformer_tiny --max-epoch 20

cp "$CORPUS/extra.$target_lang" "$root_dir/synthetic.$target_lang"
run_verbose fairseq-plugin translate "$RUN/model/checkpoint_last.pt" --fast --as-is \
  --input "$root_dir/synthetic.$target_lang" >"$root_dir/synthetic.$source_lang"

RUN=$root_dir/forwards
prepare_data translation -s "$source_lang" -t "$target_lang" --train "$CORPUS/train" "$root_dir/synthetic" \
  --weights 1 2 "${held_out_flags[@]}"
train_model notes_translation notes_transformer_tiny --max-epoch 8
evaluate_model notes_translation valid
evaluate_model notes_translation test
