"""Translation models."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, Unpack, cast, get_args, overload

from fairseq_plugin.api.comparison import ComparedModels, EvaluateOptions, ModelComparison
from fairseq_plugin.api.documents import TranslationJob
from fairseq_plugin.api.generation import GenerativeModel
from fairseq_plugin.api.model import LanguageOptions
from fairseq_plugin.api.results import EvaluationReport, TranslationResult
from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.backends.search_pool import SearchPool, supports_continuous_batching
from fairseq_plugin.documents.files import DocumentFile
from fairseq_plugin.documents.formats import FormatName, load_document_class, read_document, select_format
from fairseq_plugin.evaluation.readers import (
    ColumnSelector,
    EvaluationPaths,
    annotate_error_locations,
    read_parallel_test_set,
)
from fairseq_plugin.pipelines.language_model import Score
from fairseq_plugin.pipelines.lines import Progress, TextInput, process_lines
from fairseq_plugin.pipelines.processes import map_across_processes
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids, resolve_direction
from fairseq_plugin.pipelines.translation.pair_scoring import PairInput, join_pairs, score_pairs
from fairseq_plugin.pipelines.translation.pipeline import SearchFunction, TranslationPipeline
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary, GlossarySource
from fairseq_plugin.pipelines.translation_search import TranslationSearch
from fairseq_plugin.search.options import MAX_BEAM_SIZE, SearchOptions
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.output import open_atomic
from fairseq_plugin.utils.threads import limit_threads_after_fork
from fairseq_plugin.visualization.line_attention import LineAttention

if TYPE_CHECKING:
    import torch

# In characters × embed_dim². A job of this cost takes about as long as loading the CPU runtime.
MIN_COST_TO_COMPILE = 1 << 29

Precision = Literal["auto", "fp32"]
type TranslateOutput = str | TranslationResult | list[str] | list[TranslationResult]


class DecodingOptions(LanguageOptions, total=False):
    """The keywords that `translate` and `evaluate` share."""

    as_is: bool
    glossary: GlossarySource | None
    lenpen: float | None
    precision: Precision


class TranslateOptions(DecodingOptions, total=False):
    nbest: int
    progress: Progress
    skip_compilation: bool
    may_fork: bool
    search_pool: SearchPool | None


class DocumentOptions(TranslateOptions, total=False):
    beam: int | None
    batch_size: int | None
    fast: bool


def _get_line_flags(json: bool, options: DocumentOptions) -> dict[str, object]:
    return {"--json": json, "--as-is": options.get("as_is"), "--nbest": options.get("nbest", 1) != 1}


class TranslationEvaluateOptions(DecodingOptions, EvaluateOptions, total=False):
    columns: ColumnSelector
    skip_language_check: bool
    beam: int | None
    fast: bool
    sacrebleu_tokenizer: str | None
    sacrebleu_lowercase: bool


class TranslationModel(GenerativeModel):
    description = "translator"
    pipeline_class = TranslationPipeline

    def _get_half_dtype(self) -> torch.dtype:
        """fp16 is more precise than bf16, but T5's activations overflow it."""
        import torch

        return super()._get_half_dtype() if self.checkpoint.metadata.is_t5 else torch.float16

    def _uses_half_precision(self, fast: bool, precision: Precision) -> bool:
        if precision not in get_args(Precision):
            raise InputError(f"--precision must be {' or '.join(get_args(Precision))}, got {precision!r}")
        if (fast or self.is_fast) and precision == "fp32":
            raise InputError("--fast and --precision fp32 are mutually exclusive; remove one of them")
        return self.device.type == "cuda" and precision == "auto" and not self.checkpoint.metadata.is_t5

    @property
    def supports_continuous_batching(self) -> bool:
        """Whether `translate` uses a `search_pool`."""
        return self.is_fast and supports_continuous_batching(self._get_pipeline(fast=True).backend)

    def resolve_direction(self, source_lang: str | None = None, target_lang: str | None = None) -> list[str]:
        """Returns the model's [source, target] language codes. A language that is None gets the model's default."""
        return resolve_direction(self.checkpoint.metadata.inference_config, self.vocabularies, source_lang, target_lang)

    def _build_search_options(
        self, beam: int | None = None, nbest: int = 1, lenpen: float | None = None, fast: bool = False
    ) -> SearchOptions:
        if not 1 <= nbest <= MAX_BEAM_SIZE:
            raise InputError(f"--nbest must be in [1, {MAX_BEAM_SIZE}], got {nbest}")
        options = SearchOptions(**self.checkpoint.metadata.inference_config.generation_defaults)
        if lenpen is not None:
            options = replace(options, lenpen=lenpen)
        options = replace(options, beam=max(options.beam, nbest) if beam is None else beam)
        if nbest > options.beam:
            raise InputError(f"--nbest {nbest} requires --beam {nbest} or more, got --beam {beam}")
        # Pruning would drop the beams that become the n-best alternatives.
        if (fast or self.is_fast) and nbest == 1:
            options = options.with_pruning(recombines=True)
        return options

    @overload
    def translate(
        self,
        text: str,
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        json: Literal[False] = False,
        **options: Unpack[TranslateOptions],
    ) -> str: ...
    @overload
    def translate(
        self,
        text: str,
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        json: Literal[True],
        **options: Unpack[TranslateOptions],
    ) -> TranslationResult: ...
    @overload
    def translate(
        self,
        text: Iterable[str],
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        json: Literal[False] = False,
        **options: Unpack[TranslateOptions],
    ) -> list[str]: ...
    @overload
    def translate(
        self,
        text: Iterable[str],
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        json: Literal[True],
        **options: Unpack[TranslateOptions],
    ) -> list[TranslationResult]: ...
    @overload
    def translate(
        self,
        text: TextInput,
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        json: bool,
        **options: Unpack[TranslateOptions],
    ) -> TranslateOutput: ...
    @limit_threads_after_fork()
    def translate(
        self,
        text: TextInput,
        beam: int | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        as_is: bool = False,
        glossary: GlossarySource | None = None,
        lenpen: float | None = None,
        precision: Precision = "auto",
        json: bool = False,
        nbest: int = 1,
        progress: Progress = False,
        skip_compilation: bool = False,
        may_fork: bool = False,
        search_pool: SearchPool | None = None,
    ) -> TranslateOutput:
        """Translates each line sentence by sentence, and preserves its whitespace, markup, placeholders and numbers.

        Args:
            beam: The beam size. The default is the model's.
            batch_size: Sentences per batch. By default a token budget decides.
            fast: Uses beam pruning and, on a CPU, int8 quantization, at a small cost in BLEU.
            source_lang, target_lang: The direction, for a multilingual model.
            as_is: Passes each line to the model whole, with no preprocessing or postprocessing.
            glossary: The path of a terminology table, or a dict from source terms to target terms.
            lenpen: The length penalty. A higher value favours longer translations.
            precision: "fp32" turns off fp16 on a GPU.
            json: Returns a dict for each line, with the translation, its score, alternatives and word alignment.
            nbest: With `json`, the maximum number of translations for each line.
            skip_compilation: No more calls are expected, so a short job on a CPU does not load the CPU runtime.
            may_fork: Allows a long job to be distributed over forked processes; on a GPU, only its text processing.
            search_pool: For `serve`: merges the searches of concurrent calls, if `supports_continuous_batching`.
        """
        if nbest != 1 and not json:
            raise InputError(f"--nbest {nbest} requires --json, since plain output has one translation for each line")
        metadata = self.checkpoint.metadata
        direction = self.resolve_direction(source_lang, target_lang)
        half_precision = self._uses_half_precision(fast, precision)
        options = self._build_search_options(beam, nbest, lenpen, fast)
        special_ids = build_special_token_ids(metadata.inference_config, self.vocabularies, direction)
        parsed_glossary = None if glossary is None else Glossary.from_source(glossary, direction)
        hypothesis_count = options.beam if nbest > 1 else 1  # more than nbest, since some detokenize to the same text
        is_cpu = self.device.type == "cpu"

        def translate_lines(
            pipeline: TranslationPipeline, search: SearchFunction, lines: list[str], batch_options: BatchOptions
        ) -> list[object]:
            translations = pipeline.translate(
                lines, search, batch_options, direction, as_is, parsed_glossary, hypothesis_count
            )
            if not json:
                return [translation.texts[0] for translation in translations]
            from fairseq_plugin.pipelines.translation.nbest import build_detailed_results

            return list(
                build_detailed_results(
                    pipeline, special_ids, lines, translations, nbest, batch_options.without_progress()
                )
            )

        def process_batch(lines: list[str], batch_options: BatchOptions) -> list[object]:
            cost = sum(map(len, lines)) * metadata.options["encoder_embed_dim"] ** 2
            is_short_job = is_cpu and skip_compilation and cost < MIN_COST_TO_COMPILE
            pipeline = cast(TranslationPipeline, self._get_pipeline(fast, half_precision, compile=not is_short_job))
            pool = search_pool if supports_continuous_batching(pipeline.backend) else None
            search = TranslationSearch(pipeline.backend, special_ids, options, pool)
            if not may_fork or is_short_job or pool:
                return translate_lines(pipeline, search, lines, batch_options)
            if is_cpu:
                return map_across_processes(partial(translate_lines, pipeline, search), lines, batch_options)
            from fairseq_plugin.pipelines.translation.gpu_workers import translate_with_text_workers

            return translate_with_text_workers(
                translate_lines, pipeline, search, lines, batch_options, hypothesis_count
            )

        return cast(TranslateOutput, process_lines(text, process_batch, batch_size, progress))

    def translate_file(
        self,
        input_path: PathLike,
        output_path: PathLike,
        *,
        format: FormatName | None = None,
        overwrite: bool = False,
        encoding: str = "utf-8",
        json: bool = False,
        **options: Unpack[DocumentOptions],
    ) -> None:
        """Translates a document or a text file, and writes it atomically. Other keywords are those of `translate`.

        Args:
            format: The default is what the name and content of the file say. "text" translates each line.
            overwrite: Replaces an existing `output_path`, unless it is an input.
            encoding: The encoding of a file that has no byte-order mark and declares none, and of the glossary.
        """
        format_name = select_format(input_path, format, _get_line_flags(json, options))
        job = TranslationJob(self, encoding, {**options, "json": json})
        inputs = [input_path, self.checkpoint.name, options.get("glossary") or ""]
        with open_atomic(output_path, overwrite, inputs) as output:
            if format_name == "text":
                job.write_lines(input_path, output)
            else:
                file = read_document(input_path, format_name, encoding)
                output.write(file.encode(job.translate_document(file)))

    def translate_document[Content: (str, bytes)](
        self, content: Content, format: FormatName, *, encoding: str = "utf-8", **options: Unpack[DocumentOptions]
    ) -> Content:
        """Like `translate_file`, for the text or the bytes of a file. An HTML document may be a fragment."""
        select_format("the document", format, _get_line_flags(False, options))
        file = DocumentFile(content, load_document_class(format), "the document", encoding)
        text = TranslationJob(self, encoding, dict(options)).translate_document(file)
        return file.encode(text) if isinstance(content, bytes) else text

    @overload
    def score(
        self,
        text: str | tuple[str, str],
        *,
        batch_size: int | None = None,
        fast: bool = False,
        progress: Progress = False,
        **options: Unpack[LanguageOptions],
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Iterable[str | tuple[str, str]],
        *,
        batch_size: int | None = None,
        fast: bool = False,
        progress: Progress = False,
        **options: Unpack[LanguageOptions],
    ) -> list[Score]: ...
    @limit_threads_after_fork()
    def score(
        self,
        text: PairInput,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        batch_size: int | None = None,
        fast: bool = False,
        progress: Progress = False,
    ) -> Score | list[Score]:
        """Returns the mean natural-log probability of a pair's target tokens, with `tokens` and `unknown_words`.

        A pair is a (source, target) tuple, or a string with a tab between the two.
        """
        self._require_checkpoint("score")
        pipeline = cast(TranslationPipeline, self._get_pipeline(fast))
        direction = self.resolve_direction(source_lang, target_lang)
        special_ids = build_special_token_ids(pipeline.inference_config, self.vocabularies, direction)
        return process_lines(join_pairs(text), partial(score_pairs, pipeline, special_ids), batch_size, progress)

    @overload
    def evaluate(
        self, test: EvaluationPaths, *, compare: None = None, **options: Unpack[TranslationEvaluateOptions]
    ) -> EvaluationReport: ...
    @overload
    def evaluate(
        self, test: EvaluationPaths, *, compare: ComparedModels, **options: Unpack[TranslationEvaluateOptions]
    ) -> list[EvaluationReport]: ...
    @limit_threads_after_fork()
    def evaluate(
        self,
        test: EvaluationPaths,
        *,
        compare: ComparedModels | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        columns: ColumnSelector = None,
        skip_language_check: bool = False,
        beam: int | None = None,
        as_is: bool = False,
        glossary: GlossarySource | None = None,
        lenpen: float | None = None,
        precision: Precision = "auto",
        fast: bool = False,
        sacrebleu_tokenizer: str | None = None,
        sacrebleu_lowercase: bool = False,
        batch_size: int | None = None,
        encoding: str = "utf-8",
        progress: Progress = False,
    ) -> EvaluationReport | list[EvaluationReport]:
        """Returns the BLEU and chrF of `translate` on `test`: a table, or the prefix of a pair of files.

        `compare` holds further models or paths. The result is then a list, with this model first as the baseline.
        `columns` selects a table's source column and then one or more reference columns. `skip_language_check` accepts
        text that is identified as another language. The decoding keywords are those of `translate`.
        """
        from fairseq_plugin.evaluation.bleu import build_bleu, score_systems

        comparison = ModelComparison(self, compare)
        direction = self.resolve_direction(source_lang, target_lang)
        source_lang = source_lang or direction[0]
        target_lang = target_lang or direction[1]
        bleu = build_bleu(target_lang, sacrebleu_tokenizer, sacrebleu_lowercase)
        inference_config = self.checkpoint.metadata.inference_config
        is_multilingual = max(len(inference_config.source_languages), len(inference_config.target_languages)) > 1
        examples = read_parallel_test_set(
            test, (source_lang, target_lang), is_multilingual, columns, encoding, skip_language_check
        )
        lines = [example.texts[0] for example in examples]
        options = TranslateOptions(
            source_lang=source_lang,
            target_lang=target_lang,
            as_is=as_is,
            glossary=None if glossary is None else Glossary.from_source(glossary, direction, encoding),
            lenpen=lenpen,
            precision=precision,
            progress=progress,
        )
        with annotate_error_locations(examples):
            system_outputs = [
                model.translate(lines, beam, batch_size, fast, **options) for model in comparison.iterate_models()
            ]
        metrics_by_model = score_systems(system_outputs, [example.texts[1:] for example in examples], bleu)
        return comparison.build_report(
            metrics_by_model, source_lang=source_lang, target_lang=target_lang, lines=len(lines)
        )

    def _compute_line_attention(self, line: str, source_lang: str | None, target_lang: str | None) -> LineAttention:
        from fairseq_plugin.pipelines.attention import compute_translation_attention

        direction = self.resolve_direction(source_lang, target_lang)
        pipeline = cast(TranslationPipeline, self.pipeline)
        special_ids = build_special_token_ids(pipeline.inference_config, self.vocabularies, direction)
        search = TranslationSearch(pipeline.backend, special_ids, self._build_search_options())
        return compute_translation_attention(pipeline, search, direction, line)
