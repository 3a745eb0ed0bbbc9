#!/usr/bin/env bash
# Usage: wikitext2.sh CORPUS [FAIRSEQ-TRAIN FLAGS]
# Pretrains notes_bert_small from scratch. The directory CORPUS holds train.txt.gz, valid.txt.gz and test.txt.gz.
source "$(dirname "$0")/common.sh"

prepare_data text --train "$CORPUS/train.txt.gz" --valid "$CORPUS/valid.txt.gz" --test "$CORPUS/test.txt.gz"
train_model notes_masked_lm notes_bert_small --max-epoch 2 "${@:2}"
python "$ROOT/scripts/benchmarks/masked_baseline.py" "$RUN/model/checkpoint_last.pt" "$RUN/data"
