#!/usr/bin/env bash
# Usage: ptb.sh CORPUS [ARCH [FAIRSEQ-TRAIN FLAGS]]
# Trains a word-level language model (default: notes_lstm_lm).
# The directory CORPUS holds train.txt, valid.txt and test.txt.
arch=${2:-notes_lstm_lm}
RUN=${RUN:-runs/ptb-$arch}
source "$(dirname "$0")/common.sh"

prepare_data text --train "$CORPUS/train.txt" --valid "$CORPUS/valid.txt" --test "$CORPUS/test.txt" --tokenizer words
train_model notes_language_modeling "$arch" --max-epoch 4 "${@:3}"
run_verbose fairseq-eval-lm "$RUN/data" --user-dir fairseq_plugin --task notes_language_modeling \
  --path "$RUN/model/checkpoint_last.pt" | tail -n 1
