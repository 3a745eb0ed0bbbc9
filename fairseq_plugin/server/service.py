"""The state that the endpoints of one server share."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from fairseq_plugin.server.batching import RequestBatcher
from fairseq_plugin.server.directions import DirectionTable
from fairseq_plugin.server.downloads import DownloadStore
from fairseq_plugin.server.settings import ServerSettings
from fairseq_plugin.server.workers import WorkerPool
from fairseq_plugin.utils.errors import InputError

if TYPE_CHECKING:
    from fairseq_plugin.api import LoadedModel

MAX_WARMUP_DIRECTION_COUNT = 4
WARMUP_TEXT = "This is line 1.\tThis is <b>line</b> 2."


class ServedModel(NamedTuple):
    name: str
    kind: str  # as `info` reports it
    model: LoadedModel


class Service:
    def __init__(self, models: Mapping[str, LoadedModel], settings: ServerSettings) -> None:
        self.settings = settings
        infos = {name: model.info() for name, model in models.items()}
        self.models = {name: ServedModel(name, infos[name]["kind"], model) for name, model in models.items()}
        self.directions = DirectionTable({name: (models[name], infos[name]) for name in self.list_names("translator")})
        self.downloads = DownloadStore(max(settings.max_body_bytes * 32, 64 << 20))
        self.workers = WorkerPool(settings.workers or _choose_worker_count(models.values()))
        self.continuous_models = [
            models[name] for name in self.list_names("translator") if models[name].supports_continuous_batching
        ]
        self.batcher = RequestBatcher(self.workers, settings.batch_size, settings.max_queue_size)

    def list_names(self, *kinds: str) -> list[str]:
        return [name for name, served in self.models.items() if served.kind in kinds]

    def list_translators(self, name: str | None) -> list[str]:
        """Returns the names of the translators that may serve a request whose model parameter is `name`."""
        names = self.list_names("translator")
        return names if names and name is None else [self.select_model(name, names, "translation").name]

    def select_model(self, name: str | None, candidates: list[str], task: str) -> ServedModel:
        """Returns the model `name` among `candidates`, which support `task`. None selects the only candidate."""
        if not candidates:
            raise HTTPException(404, f"no model of this server supports {task}")
        if name is None and len(candidates) > 1:
            raise InputError(f"several models support {task}; set model to one of {', '.join(candidates)}")
        if name is not None and name not in candidates:
            raise HTTPException(404, f"model must be one of {', '.join(candidates)} for {task}, got {name!r:.80}")
        return self.models[name or candidates[0]]

    def warm_up(self) -> None:
        """Runs each model, so that no request waits for its kernels to load."""
        for name, kind, model in self.models.values():
            with suppress(InputError):  # some models reject raw text, or have no embeddings
                if kind == "translator":
                    for source, target in self.directions.directions_by_model[name][:MAX_WARMUP_DIRECTION_COUNT]:
                        model.translate(WARMUP_TEXT, source_lang=source, target_lang=target)
                else:
                    getattr(model, "tag", getattr(model, "classify", model.embed))(WARMUP_TEXT)


def _choose_worker_count(models: Collection[LoadedModel]) -> int | None:
    """int8 batches are fastest with a core each, which None selects. Any other uses all the cores, or the GPU."""
    return None if all(model.is_fast and str(model.device) == "cpu" for model in models) else 1


async def _get_service(request: Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, Depends(_get_service)]
