"""The `fairseq-plugin` command: argument parsing and printing. Slow imports wait until a subcommand runs."""

import gc
import logging
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from fairseq_plugin.cli.arguments import build_parser
from fairseq_plugin.utils.blas import import_single_threaded_numpy
from fairseq_plugin.utils.errors import InputError, redirect_stdout_to_devnull
from fairseq_plugin.utils.user_packages import import_user_package


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns the exit status. `arguments` defaults to sys.argv[1:]."""
    args = build_parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fairseq_plugin").setLevel(logging.INFO)
    try:
        if "device" in args:  # the subcommand runs a model
            import_single_threaded_numpy()
        if getattr(args, "user_dir", None) is not None:
            import_user_package(args.user_dir)
        module_name, function_name = args.handler.split(".")
        run_command = getattr(import_module(f"{__name__}.{module_name}"), function_name)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            run_command(args)
    except BrokenPipeError:
        redirect_stdout_to_devnull()
        return 141  # 128 + SIGPIPE
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
    if arguments is None and "torch" not in sys.modules:
        # The process exits next, and freeing a compiled model's tokenizer would take a twentieth of a short run.
        args.reference_cycle = args
        gc.freeze()
    return 0
