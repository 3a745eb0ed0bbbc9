#!/usr/bin/env bash
# Usage: multi30k_fr_en.sh CORPUS [FAIRSEQ-TRAIN FLAGS]
# Trains notes_transformer_tiny for 5 epochs. The directory CORPUS holds train, valid and test files in .fr and .en.
source "$(dirname "$0")/common.sh"

prepare_data translation --source-lang fr --target-lang en --train "$CORPUS/train" --valid "$CORPUS/valid" \
  --test "$CORPUS/test"
train_model notes_translation notes_transformer_tiny --max-epoch 5 "${@:2}"
evaluate_model notes_translation valid
evaluate_model notes_translation test
