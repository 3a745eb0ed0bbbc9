"""Serves a CTranslate2 conversion of t5-small with the endpoints and the request batching of `serve`.

Usage: python ctranslate2_server.py DIRECTORY OPTIONS_AS_JSON
"""

import json
import logging
import sys
from typing import Any

from timed_job import build_ctranslate2_job

from fairseq_plugin.server.listener import bind_socket, run_server
from fairseq_plugin.server.service import Service
from fairseq_plugin.server.settings import ServerSettings


class CTranslate2Model:
    """The methods that the server calls on a translator. `options` are those of `build_ctranslate2_job`."""

    supports_continuous_batching = False

    def __init__(self, directory: str, **options: Any) -> None:
        self.translate_lines = build_ctranslate2_job(directory, compute_type="int8", **options)

    def info(self) -> dict[str, object]:
        return {"kind": "translator", "directions": ["en-fr"]}

    def resolve_direction(self, source_lang: str, target_lang: str) -> list[str]:
        return [source_lang, target_lang]

    def translate(self, text: str | list[str], **_: object) -> object:
        return self.translate_lines([text])[0] if isinstance(text, str) else self.translate_lines(text)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    options = json.loads(sys.argv[2])
    settings = ServerSettings(port=0, workers=options.pop("server_workers"))
    model: Any = CTranslate2Model(sys.argv[1], **options)
    with bind_socket(settings) as listener:
        run_server(Service({"ctranslate2": model}, settings), listener)


if __name__ == "__main__":
    main()
