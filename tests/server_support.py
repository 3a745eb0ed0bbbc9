"""Runs a server on a free loopback port in a thread, and provides a translator that the tests control."""

import threading
import time
from contextlib import closing, contextmanager

import httpx2

from fairseq_plugin import InputError, LineError
from fairseq_plugin.server.listener import bind_socket, build_server
from fairseq_plugin.server.privacy import redirect_warnings
from fairseq_plugin.server.service import Service
from fairseq_plugin.server.settings import ServerSettings
from fairseq_plugin.utils.errors import emit_warning

TIMEOUT_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def open_client(port):
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False)


@contextmanager
def serve_models(models, **options):
    """Yields an HTTP client of the server."""
    service = Service(models, ServerSettings(port=0, **{"workers": 1, **options}))
    server = build_server(service)
    with bind_socket(service.settings) as listener, closing(service.workers), redirect_warnings():
        listener.listen()
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with open_client(port) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)


def post_translation(client, text, **parameters):
    return client.post("/translate", json={"q": text, "source": "fr", "target": "en", **parameters})


class UppercaseTranslator:
    """Records its batches. A line's first word can make it block until `release` is set, warn, or raise."""

    supports_continuous_batching = False

    def __init__(self, direction="fr-en"):
        self.direction = direction
        self.batches = []
        self.release = threading.Event()

    def info(self):
        return {"kind": "translator", "directions": [self.direction]}

    def resolve_direction(self, source_lang, target_lang):
        if f"{source_lang}-{target_lang}" != self.direction:
            raise InputError("unsupported direction")
        return [source_lang, target_lang]

    def translate(self, lines, **_):
        self.batches.append(lines)
        for line_number, line in enumerate(lines, 1):
            match line.split()[0]:
                case "block":
                    assert self.release.wait(TIMEOUT_SECONDS)
                case "warn":
                    emit_warning(f"the translation of {line[:60]!r} was truncated")
                case "invalid":
                    raise LineError(line_number, "the line is invalid")
                case "crash":
                    raise KeyError(line)
        return [line.upper() for line in lines]
