#!/usr/bin/env bash
# Usage: multi30k_six_directions.sh CORPUS
# Trains one multilingual model for all six directions.
# The directory CORPUS holds train, valid and test files in .en, .de and .fr.
EXTRAS=benchmarks
source "$(dirname "$0")/common.sh"

prepare_data translation --lang-pairs en-de,de-en,fr-de,de-fr,en-fr,fr-en --vocab-size 10000 \
  --train "$CORPUS/train" --valid "$CORPUS/valid" --test "$CORPUS/test"
train_model notes_translation notes_transformer_tiny --max-epoch 5 --dropout 0.1
run_verbose python "$ROOT/scripts/benchmarks/directions.py" "$RUN/model/checkpoint_last.pt" "$CORPUS/test" en de fr
