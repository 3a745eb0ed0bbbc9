# Sourced by each recipe. $1 is the corpus directory; results go to $RUN (default: runs/ and the recipe's name).
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../environment.sh"
[[ -d ${1:-} ]] || { sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2; exit 2; }
CORPUS=$1
RUN=${RUN:-runs/$(basename "$0" .sh)}
use_environment "${EXTRAS:-}"

# prepare_data KIND FLAGS...: skipped if $RUN/data exists, so that a recipe can resume.
prepare_data() {
  [[ -d $RUN/data ]] || run_verbose fairseq-plugin prepare "$@" --dest "$RUN/data"
}

# train_model TASK ARCH FLAGS...: saves in $RECIPE_SAVE_DIR (default: $RUN/model).
train_model() {
  run_verbose fairseq-train "$RUN/data" --user-dir fairseq_plugin --task "$1" --arch "$2" "${@:3}" \
    --no-epoch-checkpoints --save-dir "${RECIPE_SAVE_DIR:-$RUN/model}"
}

# evaluate_model TASK SPLIT: prints the score of the last checkpoint.
evaluate_model() {
  run_verbose fairseq-generate "$RUN/data" --user-dir fairseq_plugin --task "$1" --gen-subset "$2" \
    --path "$RUN/model/checkpoint_last.pt" --results-path "$RUN" \
    >/dev/null 2>"$RUN/generate.log" || cat "$RUN/generate.log" >&2
  tail -n 1 "$RUN/generate-$2.txt"
}

# print_moses_bleu SPLIT TRANSLATE-FLAGS...: prints the last checkpoint's en-de BLEU, as Multi30k papers report it.
print_moses_bleu() {
  run_verbose fairseq-plugin translate "$RUN/model/checkpoint_last.pt" -s en -t de "${@:2}" --input "$CORPUS/$1.en" \
    >"$RUN/$1.de"
  run_verbose python "$ROOT/scripts/benchmarks/moses_bleu.py" de "$RUN/$1.de" "$CORPUS/$1.de"
}
