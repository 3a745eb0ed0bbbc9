#!/usr/bin/env bash
# Usage: tagging.sh CORPUS [FAIRSEQ-TRAIN FLAGS]
# Fine-tunes $MODEL (default: FacebookAI/roberta-base) as a tagger for 3 epochs.
# The directory CORPUS holds train.conll, valid.conll and test.conll.
EXTRAS=huggingface
source "$(dirname "$0")/common.sh"

[[ -f $RUN/bert.pt ]] || run_verbose fairseq-plugin import "${MODEL:-FacebookAI/roberta-base}" --output "$RUN/bert.pt"
prepare_data tagging --train "$CORPUS/train.conll" --valid "$CORPUS/valid.conll" --test "$CORPUS/test.conll" \
  --vocab-from "$RUN/bert.pt"
train_model notes_tagging notes_bert_base --init-from "$RUN/bert.pt" --max-epoch 3 "${@:2}"
evaluate_model notes_tagging test
