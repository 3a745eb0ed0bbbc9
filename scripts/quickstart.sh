#!/usr/bin/env bash
# Trains a translator with fairseq-train, scores it with fairseq-generate, and translates one sentence.
#
#   scripts/quickstart.sh                                    a synthetic French-English corpus
#   scripts/quickstart.sh TSV_OR_PREFIX [SOURCE TARGET]      your own corpus (default languages: fr en)
#
# EPOCHS sets the number of training epochs. Each run gets a new directory under runs/.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment

corpus=${1:-}
source_lang=${2:-fr}
target_lang=${3:-en}
mkdir -p runs
run_dir=$(mktemp -d runs/quickstart-XXXX)
trap 'rmdir "$run_dir" 2>/dev/null || true' EXIT

if [[ -z $corpus ]]; then
  run_verbose python "$ROOT/scripts/synthetic_corpus.py" "$run_dir/text"
  split_flags=(--train "$run_dir/text/train.tsv" --valid "$run_dir/text/valid.tsv" --test "$run_dir/text/test.tsv")
  eval_split=test
else
  split_flags=(--train "$corpus")
  eval_split=valid
fi
run_verbose fairseq-plugin prepare translation --source-lang "$source_lang" --target-lang "$target_lang" \
  "${split_flags[@]}" --dest "$run_dir/data"

if [[ -z $corpus ]]; then
  training_flags=(--max-epoch "${EPOCHS:-4}" --max-tokens 1024)
else
  # A small corpus needs more epochs. The two index files total 24 bytes per pair.
  pair_count=$(($(cat "$run_dir"/data/train.*.idx | wc -c) / 24))
  training_flags=(--max-epoch "${EPOCHS:-$((pair_count < 100000 ? 12 : 4))}")
fi
run_verbose fairseq-train "$run_dir/data" --user-dir fairseq_plugin --task notes_translation \
  --arch notes_transformer_small "${training_flags[@]}" --no-epoch-checkpoints --save-dir "$run_dir/model"

generate_command=(fairseq-generate "$run_dir/data" --user-dir fairseq_plugin --task notes_translation
  --gen-subset "$eval_split" --path "$run_dir/model/checkpoint_best.pt")
printf '\n$ %s\n' "${generate_command[*]}" >&2
"${generate_command[@]}" >"$run_dir/generate.log" 2>&1 || { tail "$run_dir/generate.log" >&2; exit 1; }

sentence="Je suis étudiant."
[[ $source_lang == fr ]] || sentence=$(head -n 1 "$run_dir/data/raw/valid.${source_lang//-/_}")
translation=$(run_verbose fairseq-plugin translate "$run_dir/model/checkpoint_best.pt" <<<"$sentence")

bleu=$(grep -o 'BLEU = [0-9.]*' "$run_dir/generate.log" | tail -n 1)
printf '\nHeld-out %s\n%s -> %s\n' "$bleu" "$sentence" "$translation"
