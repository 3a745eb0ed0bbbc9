"""Exceptions for invalid user input, and the reporting of errors and warnings."""

import contextlib
import importlib
import os
import re
import sys
import warnings
from traceback import walk_stack
from types import ModuleType, TracebackType
from typing import Any


class InputError(ValueError):
    """A file, flag or checkpoint is invalid. The message states the cause and needs no traceback."""


class LineError(InputError):
    """One input line is invalid. `line` is its 1-based number, and `answers` holds the earlier lines' results."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason
        self.answers: list[Any] = []

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports the optional dependency `module`, or raises an InputError that says to install the extra `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            f"optional dependency {module} is not installed; "
            f"in the plugin's source directory, run: pip install '.[{extra}]'"
        ) from None


def is_fairseq_command() -> bool:
    """Whether this process is fairseq-train, fairseq-generate or another of fairseq's commands."""
    return bool(re.search(r"(^|[/\\])fairseq(-[a-z-]+|_cli[/\\]\w+\.py)$", sys.argv[0] if sys.argv else ""))


def install_input_error_hook() -> None:
    """Sets `sys.excepthook` to omit the traceback of InputError, OSError, KeyboardInterrupt and BrokenPipeError.

    Does nothing unless this process is a fairseq command.
    """
    if not is_fairseq_command():
        return
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # hydra's error reporter crashes on Python 3.10 and later
    previous_hook = sys.excepthook

    def report_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt | BrokenPipeError):
            return redirect_stdout_to_devnull()
        # fairseq replaces an error from loading weights with a bare Exception, whose context is the InputError.
        if error_type is Exception and isinstance(error.__context__, InputError):
            error = error.__context__
        if isinstance(error, InputError | OSError):
            return print(f"error: {error}", file=sys.stderr)
        previous_hook(error_type, error, traceback)

    sys.excepthook = report_exception


def redirect_stdout_to_devnull() -> None:
    """Prevents a second BrokenPipeError when Python flushes standard output at exit."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def emit_warning(message: str) -> None:
    """Issues a UserWarning that is attributed to the innermost stack frame outside this package and contextlib."""
    package_directory = os.path.dirname(os.path.dirname(__file__))
    stack_level = 1
    for frame, _ in walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith((package_directory, contextlib.__file__)):
            break
        stack_level += 1
    warnings.warn(message, stacklevel=stack_level)
