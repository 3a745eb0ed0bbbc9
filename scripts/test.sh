#!/usr/bin/env bash
# Runs ruff, mypy, import-linter and the tests. --quick runs a subset of the tests; other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment test
cd "$ROOT"

if [[ ${1:-} == --quick ]]; then
  # The networks, the CPU runtime, the text pipeline and the file formats. They train only one translator.
  set -- tests/{nn,optim,text,utils,checkpoint/test_{stored_names,released_formats}.py} \
    tests/backends/test_{selection,cpu_runtime,cpu_runtime_kernels}.py tests/data/test_{conll,filtering}.py \
    tests/pipelines/test_{scripted_model,number_matching,protected_spans}.py "${@:2}"
fi

ruff check .
ruff format --check .
mypy
lint-imports --no-cache
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
