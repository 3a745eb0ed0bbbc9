"""The location of the user's cache."""

import os
from pathlib import Path


def get_user_cache_directory() -> Path | None:
    """Returns the plugin's directory under XDG_CACHE_HOME or ~/.cache, or None if neither is an absolute path."""
    directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(directory, "fairseq-plugin") if os.path.isabs(directory) else None
