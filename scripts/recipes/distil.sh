#!/usr/bin/env bash
# Usage: distil.sh CORPUS SOURCE TARGET TEACHER [PIECES]
# Knowledge distillation: trains a student with one decoder layer on the translations of the checkpoint TEACHER.
# The directory CORPUS holds train, valid and test files in .SOURCE and .TARGET.
# PIECES is the size of the student's target vocabulary (default: 3000), and the source vocabulary is twice that.
# A large alphabet or corpus needs more.
source "$(dirname "$0")/common.sh"
source_lang=$2
target_lang=$3
teacher=$4
piece_count=${5:-3000}

mkdir -p "$RUN"
cp "$CORPUS/train.$source_lang" "$RUN/distilled.$source_lang"
run_verbose fairseq-plugin translate "$teacher" -s "$source_lang" -t "$target_lang" --fast --as-is \
  --input "$RUN/distilled.$source_lang" >"$RUN/distilled.$target_lang"

prepare_data translation -s "$source_lang" -t "$target_lang" --train "$RUN/distilled" "$CORPUS/train" --weights 1 1 \
  --valid "$CORPUS/valid" --test "$CORPUS/test" --vocab-size $((2 * piece_count)) --target-vocab-size "$piece_count"
train_model notes_translation notes_transformer_tiny --encoder-layers 2 --decoder-layers 1 --max-epoch 16
evaluate_model notes_translation valid
run_verbose fairseq-plugin evaluate "$teacher" "$RUN/model/checkpoint_last.pt" --test "$CORPUS/test"
