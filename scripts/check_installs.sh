#!/usr/bin/env bash
# Installs the committed plugin into a new environment by each route, runs it outside the checkout, and uninstalls it.
#
#   scripts/check_installs.sh [ROUTE...]     wheel, sdist and git by default; also uv, checkout and compiled
#
# PYTHON chooses the interpreter. If it already has torch, that one is used. "checkout" does not install the plugin:
# it passes the package directory to --user-dir, and installs the fairseq fork that FAIRSEQ names. "compiled" installs
# neither torch nor fairseq, and translates with the compiled model in the directory COMPILED_MODEL
# (into TARGET_LANG, if it is multilingual). It cannot be combined with another route.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[[ -z ${COMPILED_MODEL:-} ]] || COMPILED_MODEL=$(realpath "$COMPILED_MODEL")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone --quiet "$root" clone
venv_flags=(--system-site-packages)
[[ $* != compiled ]] || venv_flags=()
(cd clone && "${PYTHON:-python$(<.python-version)}" -m venv "${venv_flags[@]}" ../env)
export PATH="$work_directory/env/bin:$PATH"
run_pip() { python -m pip --quiet --disable-pip-version-check "$@"; }

if [[ $* == compiled ]]; then
  : "${COMPILED_MODEL:?set it to the directory of a compiled translator}"
  run_pip install --requirement clone/scripts/requirements-compiled.txt --constraint clone/scripts/constraints.txt
  run_pip install --no-deps ./clone
  python -c 'from importlib.util import find_spec; assert not (find_spec("torch") or find_spec("fairseq"))'
  echo '<p>The <b>red</b> house has 3 doors.</p>' >page.html
  fairseq-plugin translate "$COMPILED_MODEL" --input page.html ${TARGET_LANG:+--target-lang "$TARGET_LANG"} | grep '<b>'
  size_mb=$(du -sm env | cut -f1)
  ((size_mb < 600)) || { echo "compiled: the environment takes $size_mb MB, expected under 600" && exit 1; }
  echo "compiled: ok, $size_mb MB"
  exit
fi

run_pip install --upgrade pip build
python clone/scripts/patch_omegaconf.py wheels
python -c 'import torch' 2>/dev/null || run_pip install --constraint clone/scripts/constraints.txt torch
python clone/scripts/synthetic_corpus.py text

# run_smoke_test USER_DIR PLUGIN_COMMAND...
run_smoke_test() {
  rm -rf data model
  "${@:2}" prepare translation -s fr -t en --train text/train.tsv --valid text/valid.tsv \
    --test text/test.tsv --dest data
  fairseq-train data --user-dir "$1" --task notes_translation --arch notes_transformer_tiny --encoder-layers 1 \
    --decoder-layers 1 --max-epoch 2 --max-tokens 600 --optimizer notes_muon --save-dir model
  fairseq-generate data --user-dir "$1" --task notes_translation --path model/checkpoint_last.pt | grep 'BLEU ='
  echo "Je suis étudiant." | "${@:2}" translate model/checkpoint_last.pt | grep 'I am'
}

check_route() {
  case $1 in
    wheel | sdist) python -m build "--$1" --outdir "$1" clone && run_pip install --find-links wheels "$1"/* ;;
    git) run_pip install --find-links wheels "git+file://$work_directory/clone" ;;
    uv) run_pip install uv && (cd clone && uv pip install --python "$work_directory/env" --excludes <(echo torch) .) ;;
    checkout)
      run_pip install --find-links wheels \
        "${FAIRSEQ:?set it to the pip requirement of a fairseq fork that imports on this Python}" \
        --requirement clone/scripts/requirements-compiled.txt
      run_smoke_test clone/fairseq_plugin env PYTHONPATH=clone python -m fairseq_plugin.cli
      return
      ;;
    *) echo "unknown route '$1'; expected wheel, sdist, git, uv or checkout, or compiled alone" && return 2 ;;
  esac
  run_smoke_test fairseq_plugin fairseq-plugin
  run_pip uninstall --yes fairseq-plugin fairseq hydra-core omegaconf # so that the next route resolves them again
  [[ -z $(find env -name 'fairseq_plugin_startup.p*' -not -path '*/__pycache__/*') ]]
}

(($#)) || set -- wheel sdist git
for route; do
  trap 'tail -n 30 log >&3' ERR
  set -E
  check_route "$route" 3>&2 >log 2>&1
  versions=$(python -c 'import sys, torch; print("Python", sys.version.split()[0], "and torch", torch.__version__)')
  echo "$route: ok, $(grep -o 'BLEU = [0-9.]*' log), $versions"
done
