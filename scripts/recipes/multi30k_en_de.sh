#!/usr/bin/env bash
# Usage: multi30k_en_de.sh CORPUS [FAIRSEQ-TRAIN FLAGS]
# Trains notes_transformer_tiny for quality. The directory CORPUS holds train, valid and test files in .en and .de.
EXTRAS=benchmarks
source "$(dirname "$0")/common.sh"

prepare_data translation --source-lang en --target-lang de --train "$CORPUS/train" --valid "$CORPUS/valid" \
  --test "$CORPUS/test"
train_model notes_translation notes_transformer_tiny --max-epoch 38 --max-tokens 1600 --dropout 0.2 \
  --consistency 1.5 "${@:2}"
for split in valid test; do
  evaluate_model notes_translation $split
  print_moses_bleu $split
done
