"""Regular expressions that are compiled at their first use. Each takes about a millisecond, and a run uses few."""

from functools import cached_property
from typing import cast

import regex


class _LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self._arguments = pattern, flags

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return regex.compile(*self._arguments)

    def __getattr__(self, name: str) -> object:
        """Stores the attribute, so that later lookups do not reach this method."""
        value = vars(self)[name] = getattr(self._compiled, name)
        return value


def compile_lazily(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """Like `regex.compile`. Call the result's methods; the functions of the `regex` module do not accept it."""
    return cast("regex.Pattern[str]", _LazyPattern(pattern, flags))
