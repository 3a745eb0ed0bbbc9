"""The manifest of an export directory, by which --overwrite distinguishes exported files from the user's files."""

from pathlib import Path

MANIFEST_FILENAME = "fairseq-plugin-files.txt"


def _list_relative_paths(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]


def write_export_manifest(output_directory: Path) -> None:
    """Records every file that is in `output_directory` as exported."""
    relative_paths = sorted(_list_relative_paths(output_directory))
    (output_directory / MANIFEST_FILENAME).write_text("".join(f"{path}\n" for path in relative_paths), encoding="utf-8")


def list_exported_files(output_directory: Path) -> list[Path]:
    """Returns the manifest and the existing files that it lists, or [] if `output_directory` has no manifest."""
    manifest_path = output_directory / MANIFEST_FILENAME
    if not manifest_path.is_file():
        return []
    exported_paths = {MANIFEST_FILENAME, *manifest_path.read_text(encoding="utf-8").splitlines()}
    return [output_directory / path for path in _list_relative_paths(output_directory) if path in exported_paths]
