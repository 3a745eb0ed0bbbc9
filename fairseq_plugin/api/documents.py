"""Translates parsed documents and text files with a TranslationModel."""

from collections.abc import Callable
from itertools import batched
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from fairseq_plugin.documents.base import Languages
from fairseq_plugin.documents.files import DocumentFile
from fairseq_plugin.pipelines.lines import (
    Progress,
    clear_progress_bar,
    extend_progress_bar,
    open_progress_bar,
    process_stream,
)
from fairseq_plugin.pipelines.processes import get_parallel_chunk_size
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary
from fairseq_plugin.pipelines.translation.segments import translate_segments
from fairseq_plugin.text.languages import get_base_language, match_language_codes
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError, LineError
from fairseq_plugin.utils.output import format_json

if TYPE_CHECKING:
    from fairseq_plugin.checkpoint.files import Checkpoint


class _Translator(Protocol):
    """The members of TranslationModel that a job uses."""

    checkpoint: Checkpoint
    vocabularies: Vocabularies

    @property
    def translate(self) -> Callable[..., Any]: ...

    def resolve_direction(self, source_lang: str | None, target_lang: str | None) -> list[str]: ...


class TranslationJob:
    """Passes the lines of one file to `model.translate` in chunks. `options` are keywords of that method."""

    def __init__(self, model: _Translator, encoding: str, options: dict[str, Any]) -> None:
        self.model = model
        self.encoding = encoding
        self.options = dict(options)
        self.progress: Progress = self.options.pop("progress", False)

    def write_lines(self, path: PathLike | None, output: BinaryIO) -> None:
        """Writes a line of UTF-8 to `output` for each line of the file `path`, or of standard input if it is None."""
        format_result = format_json if self.options.get("json") else str
        self._set_direction(self.options.get("source_lang"), self.options.get("target_lang"))
        chunk_size = 1 if self.options.get("batch_size") == 1 else get_parallel_chunk_size()
        with open_progress_bar(self.progress, unit=" lines") as progress_bar:

            def translate_chunk(lines: list[str]) -> list[Any]:
                extend_progress_bar(progress_bar, len(lines))
                results = self._translate_chunk(lines, progress_bar)
                self.options["skip_compilation"] = False  # a stream with a second chunk may be long
                return results

            for results in process_stream(path, self.encoding, translate_chunk, chunk_size):
                clear_progress_bar(progress_bar)
                output.writelines(f"{format_result(result)}\n".encode() for result in results)
                output.flush()

    def translate_document(self, file: DocumentFile) -> str:
        """Returns the text of the translated `file`."""
        languages = self._resolve_languages(file)
        with open_progress_bar(self.progress, unit=" segments") as progress_bar, file.annotate_errors():

            def translate_lines(lines: list[str]) -> list[str]:
                extend_progress_bar(progress_bar, len(lines), " segments")
                try:
                    chunks = batched(lines, get_parallel_chunk_size(), strict=False)
                    return [text for chunk in chunks for text in self._translate_chunk(list(chunk), progress_bar)]
                except LineError as error:  # its number is not that of a line of the file
                    raise InputError(f"{file.name}: {error.reason}") from None

            translations = translate_segments(file.document.extract_segments(languages), translate_lines)
            return file.render(file.document.build_edits(translations, languages))

    def _translate_chunk(self, lines: list[str], progress_bar: Progress) -> list[Any]:
        return self.model.translate(lines, progress=progress_bar, **self.options)

    def _set_direction(self, source_lang: str | None, target_lang: str | None) -> list[str]:
        """Stores the languages and their glossary in `options`, and returns the model's codes for them."""
        direction = self.model.resolve_direction(source_lang, target_lang)
        self.options.update(source_lang=source_lang, target_lang=target_lang)
        if glossary := self.options.get("glossary"):
            self.options["glossary"] = Glossary.from_source(glossary, direction, self.encoding)
        return direction

    def _resolve_languages(self, file: DocumentFile) -> Languages:
        """Each language is the requested one, or else the one that a bilingual `file` declares, or else the model's."""
        declared = file.document.declared_languages
        requested = [self.options.get("source_lang"), self.options.get("target_lang")]
        for side, flag_value, declared_code in zip(Languages._fields, requested, declared, strict=True):
            if flag_value and declared_code and not _is_same_language(declared_code, flag_value):
                raise InputError(
                    f"{file.name} declares the {side} language {declared_code}, but --{side}-lang is {flag_value}; "
                    "change one of them"
                )
        codes = [flag_value or code or None for flag_value, code in zip(requested, declared, strict=True)]
        try:
            direction = self._set_direction(*codes)
        except InputError as error:
            if codes == requested:
                raise
            raise InputError(
                f"{file.name} declares the languages {', '.join(filter(None, declared))}: {error}"
            ) from None
        # A model without language tokens accepts any code, but its output would be labelled with the wrong language.
        inference_config = self.model.checkpoint.metadata.inference_config
        model_target = get_base_language((self.model.vocabularies.languages or [""])[-1])
        is_unchecked = not inference_config.target_languages and len(model_target) == 2
        if is_unchecked and not _is_same_language(direction[1], model_target):
            raise InputError(f"cannot translate {file.name} into {direction[1]}: the model's target is {model_target}")
        tags = [
            declared_code or _convert_to_tag(flag_value or model_code, model_code)
            for declared_code, flag_value, model_code in zip(declared, requested, direction, strict=True)
        ]
        return Languages(*tags)


def _is_same_language(code: str, other_code: str) -> bool:
    return bool(match_language_codes(code, [other_code]))


def _convert_to_tag(code: str, model_code: str) -> str:
    """Returns the BCP 47 tag for `code`, or the empty string for a name such as "target"."""
    if len(code) in (0, 2):
        return code.lower()
    import langcodes

    # The region of mBART's en_XX or ar_AR is no choice of the user's.
    is_nominal_region = code == model_code and code[3:].lower() in ("xx", code[:2])
    for candidate in (get_base_language(code),) if is_nominal_region else (code, get_base_language(code)):
        if langcodes.tag_is_valid(candidate):
            return langcodes.standardize_tag(candidate, macro=True)
    return ""
