#!/usr/bin/env bash
# Usage: tatoeba.sh CORPUS [LANGUAGE [EPOCHS [SIZE [FAIRSEQ-TRAIN FLAGS]]]]
# Trains a Transformer from LANGUAGE (default: fr) into English, for EPOCHS (default: 3).
# SIZE is small (the default) or tiny. The Chinese corpus is small, and scores best with 40 epochs of tiny.
# The directory CORPUS holds train.tsv, valid.tsv and test.tsv, with English in the second column.
RUN=${RUN:-runs/tatoeba-${2:-fr}-en}
source "$(dirname "$0")/common.sh"

prepare_data translation --source-lang "${2:-fr}" --target-lang en \
  --train "$CORPUS/train.tsv" --valid "$CORPUS/valid.tsv" --test "$CORPUS/test.tsv"
train_model notes_translation "notes_transformer_${4:-small}" --max-epoch "${3:-3}" "${@:5}"
evaluate_model notes_translation test
