"""The `translate` subcommand. The input is parsed and the output is checked first, since loading a model is slow."""

import sys
from argparse import Namespace
from contextlib import nullcontext

from fairseq_plugin.cli.runner import load_model, open_terminal_progress_bar
from fairseq_plugin.documents.formats import read_document, select_format
from fairseq_plugin.utils.output import open_atomic

_OPTION_NAMES = "beam", "batch_size", "source_lang", "target_lang", "as_is", "glossary", "lenpen", "json", "nbest"


def run_translate(args: Namespace) -> None:
    line_flags = {"--json": args.json, "--as-is": args.as_is, "--nbest": args.nbest != 1}
    format_name = select_format(args.input, args.format, line_flags)
    inputs = [args.input, args.checkpoint, args.glossary or ""]
    with open_atomic(args.output, args.overwrite, inputs) if args.output else nullcontext(sys.stdout.buffer) as output:
        file = None if format_name == "text" else read_document(args.input, format_name, args.encoding)
        declares_languages = file is not None and any(file.document.declared_languages)  # they select the direction
        model = load_model(args, None if declares_languages else (args.source_lang, args.target_lang))
        from fairseq_plugin.api.documents import TranslationJob

        _ = model.translate  # raises for a model of another task
        is_interactive = not file and (args.batch_size == 1 or (args.input is None and sys.stdin.isatty()))
        with open_terminal_progress_bar(not is_interactive) as progress_bar:
            options = {name: getattr(args, name) for name in _OPTION_NAMES}
            options.update(
                precision=args.precision or "auto", progress=progress_bar, skip_compilation=True, may_fork=True
            )
            job = TranslationJob(model, args.encoding, options)
            if file is None:
                return job.write_lines(args.input, output)
            text = job.translate_document(file)
        output.write(file.encode(text))
        output.flush()
