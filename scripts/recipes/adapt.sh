#!/usr/bin/env bash
# Usage: adapt.sh CORPUS SOURCE TARGET MODEL GENERAL [FAIRSEQ-TRAIN FLAGS]
# Domain adaptation: fine-tunes the checkpoint MODEL on in-domain pairs, mixed with the general-domain pairs GENERAL to
# limit catastrophic forgetting. The directory CORPUS holds the in-domain train.tsv, valid.tsv and test.tsv.
source "$(dirname "$0")/common.sh"
source_lang=$2
target_lang=$3
model=$4
general_corpus=$5

prepare_data translation -s "$source_lang" -t "$target_lang" --train "$CORPUS/train.tsv" "$general_corpus" \
  --weights 1 1 --valid "$CORPUS/valid.tsv" --vocab-from "$model"
train_model notes_translation notes_transformer_tiny --init-from "$model" --max-epoch 1 "${@:6}"
run_verbose fairseq-plugin evaluate "$model" "$RUN/model/checkpoint_last.pt" --test "$CORPUS/test.tsv"
