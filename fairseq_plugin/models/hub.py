"""The hub interface that `from_pretrained` returns."""

import copy
import os
from typing import Any

from fairseq import hub_utils
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig, open_dict

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.checkpoint.validation import validate_checkpoints
from fairseq_plugin.pipelines.lines import TextInput, process_lines
from fairseq_plugin.utils.errors import InputError

TASK_NAMES_BY_FAMILY = {
    "translator": "notes_translation",
    "lstm_translator": "notes_translation",
    "word2vec": "notes_word2vec",
    "bert": "notes_masked_lm",
}
PIPELINE_OPTION_NAMES = "as_is", "glossary", "source_lang", "target_lang"


class NotesHub(hub_utils.GeneratorHubInterface):
    """fairseq's hub interface, whose `translate` and `sample` return the same text as fairseq-interactive."""

    tokenizer: Any
    bpe: Any

    @classmethod
    def from_checkpoint(
        cls,
        model_name_or_path: str | os.PathLike[str],
        checkpoint_file: str = "model.pt",
        data_name_or_path: str = ".",
        **kwargs: Any,
    ) -> NotesHub:
        model_directory = os.fspath(model_name_or_path)
        if os.path.isdir(model_directory):
            paths = (os.path.join(model_directory, name) for name in checkpoint_file.split(os.pathsep))
            validate_checkpoints({"path": os.pathsep.join(paths)}, "from_pretrained")
        components = hub_utils.from_pretrained(model_directory, checkpoint_file, data_name_or_path, **kwargs)
        if not hasattr(components["models"][0], "vocabularies"):
            raise InputError(f"checkpoint_file {checkpoint_file} does not contain a notes_ model")
        return cls(components["args"], components["task"], components["models"])

    def __init__(self, cfg: DictConfig, task: FairseqTask, models: list[BaseFairseqModel]) -> None:
        if not hasattr(task, "build_interactive_handler"):
            task = _build_notes_task(models[0])
        super().__init__(cfg, task, models)
        self.bpe_adapter = self.task.build_bpe_adapter(self.tokenizer, self.bpe)
        self.tokenizer = None
        self.bpe = self.bpe_adapter

    def translate(
        self, sentences: TextInput, beam: int | None = None, verbose: bool = False, **kwargs: Any
    ) -> str | list[str]:
        """Calls `sample`, by default with the checkpoint's beam size."""
        if beam is None:
            beam = self.models[0].inference_config.generation_defaults.get("beam", 5)
        return self.sample(sentences, beam, verbose, **kwargs)

    def sample(self, sentences: TextInput, beam: int = 1, verbose: bool = False, **kwargs: Any) -> str | list[str]:
        """Returns the best output for one string, or a list of them for several.

        `kwargs` takes fairseq's generation flags, `batch_size`, `progress` and the PIPELINE_OPTION_NAMES.
        """
        pipeline_options = {name: kwargs.pop(name) for name in PIPELINE_OPTION_NAMES if name in kwargs}
        batch_size = kwargs.pop("batch_size", None)
        progress = kwargs.pop("progress", False)
        overrides = {**self.models[0].inference_config.get_generation_defaults(kwargs), **kwargs, "beam": beam}
        flags = copy.deepcopy(self.cfg.generation)
        with open_dict(flags):
            for name, value in overrides.items():
                flags[name] = value
        handler = self.task.build_interactive_handler(list(self.models), flags, self.bpe_adapter, **pipeline_options)

        def generate_best_texts(lines: list[str], batch_options: BatchOptions) -> list[str]:
            return [result.nbest[0][0] for result in handler(lines, batch_options)]

        return process_lines(sentences, generate_best_texts, batch_size, progress)


def _build_notes_task(model: BaseFairseqModel) -> FairseqTask:
    """Builds the notes_ task that runs `model`, which was trained under an upstream fairseq task."""
    from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

    if model.vocabularies.labels:
        task_name = "notes_classification"
    else:
        task_name = TASK_NAMES_BY_FAMILY.get(model.family, "notes_language_modeling")
    task = TASK_REGISTRY[task_name].setup_task(TASK_DATACLASS_REGISTRY[task_name](data=os.devnull))
    task.load_state_dict({"lexicon": model.vocabularies.to_state()})
    return task
