#!/usr/bin/env bash
# Usage: new_script.sh CORPUS [LANGUAGE [EPOCHS [FAIRSEQ-TRAIN FLAGS]]]
# Fine-tunes t5-small from English into LANGUAGE (default: zh), whose script its tokenizer lacks, and compares it with a
# tiny Transformer from scratch. t5-small trains for EPOCHS (default: 1), and the tiny model for 18 times as many,
# which takes a little longer on a CPU. Both are scored by test BLEU and chrF.
# The directory CORPUS holds Tatoeba's train.tsv, valid.tsv and test.tsv, with English in the second column.
EXTRAS=huggingface
source "$(dirname "$0")/common.sh"
target_lang=${2:-zh}
epoch_count=${3:-1}
root_directory=$RUN
data_flags=(-s en -t "$target_lang" --columns 2,1 --train "$CORPUS/train.tsv" --valid "$CORPUS/valid.tsv")

mkdir -p "$root_directory"
[[ -f $root_directory/t5.pt ]] || run_verbose fairseq-plugin import google-t5/t5-small --output "$root_directory/t5.pt"

RUN=$root_directory/t5
prepare_data translation "${data_flags[@]}" --vocab-from "$root_directory/t5.pt" --extra-vocab-size 2000
train_model notes_translation notes_transformer --init-from "$root_directory/t5.pt" --max-epoch "$epoch_count" "${@:4}"

RUN=$root_directory/scratch
prepare_data translation "${data_flags[@]}"
train_model notes_translation notes_transformer_tiny --max-epoch $((18 * epoch_count)) "${@:4}"

run_verbose fairseq-plugin evaluate "$root_directory"/{scratch,t5}/model/checkpoint_last.pt \
  --test "$CORPUS/test.tsv" --columns 2,1
