"""Starts commands by forking a process that has imported fairseq, which saves each run of a sweep the import time."""

import importlib
import os
import runpy
import sys
import traceback

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the default check initializes CUDA, which does not survive a fork
COMMAND_MODULES = {f"fairseq-{name}": importlib.import_module(f"fairseq_cli.{name}") for name in ("train", "generate")}
importlib.import_module("torch._dynamo")  # otherwise torch's optimizers import it in every run


def fork_command(argv: list[str], output_fd: int) -> int:
    """Runs a key of COMMAND_MODULES, or `python SCRIPT`, in a forked child, and returns the child's process id.

    The child's stdout and stderr go to `output_fd`.
    """
    sys.stdout.flush()
    if child_pid := os.fork():
        return child_pid
    exit_code = 1
    try:
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        if argv[0] in COMMAND_MODULES:
            sys.argv = argv
            COMMAND_MODULES[argv[0]].cli_main()
        else:
            sys.argv = argv[1:]
            runpy.run_path(argv[1], run_name="__main__")
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(exit_code)
