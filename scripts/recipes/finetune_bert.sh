#!/usr/bin/env bash
# Usage: finetune_bert.sh CORPUS TEXT_COLUMNS [FAIRSEQ-TRAIN FLAGS]
# Fine-tunes $MODEL (default: google-bert/bert-base-uncased) for 2 epochs.
# The directory CORPUS holds the tables train.* and valid.*.
# TEXT_COLUMNS is "sentence" for SST-2, "sentence1,sentence2" for MRPC, and "1,2" for STS-B.
# $LABEL names the label column (default: label). For STS-B it is 3.
EXTRAS=huggingface
RUN=${RUN:-runs/bert-$(basename "${1:-.}")}
source "$(dirname "$0")/common.sh"

[[ -f $RUN/bert.pt ]] || run_verbose fairseq-plugin import "${MODEL:-google-bert/bert-base-uncased}" \
  --output "$RUN/bert.pt"
prepare_data classification --train "$CORPUS"/train.* --valid "$CORPUS"/valid.* \
  --text-columns "${2:?TEXT_COLUMNS is required, such as sentence or sentence1,sentence2}" \
  --label-column "${LABEL:-label}" --vocab-from "$RUN/bert.pt"
train_model notes_classification notes_bert_base --init-from "$RUN/bert.pt" --max-epoch 2 "${@:3}"
evaluate_model notes_classification valid
