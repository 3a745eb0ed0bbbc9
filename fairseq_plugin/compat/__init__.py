"""Patches for fairseq 0.12.

The start-up hook loads this package under another name, so it uses relative imports and nothing else of the plugin.
"""


def patch_fairseq() -> None:
    """Applies every patch in `patches.PATCHES`, once per process."""
    import fairseq

    if getattr(fairseq, "is_patched_by_plugin", False):
        return
    fairseq.is_patched_by_plugin = True

    from .patches import PATCHES

    for apply_patch in PATCHES:
        apply_patch()
