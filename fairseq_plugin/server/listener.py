"""Binds the server's socket, and runs uvicorn on it."""

import logging
import signal
import socket
import sys
from contextlib import closing

import uvicorn
from threadpoolctl import threadpool_limits

from fairseq_plugin.server.app import build_app
from fairseq_plugin.server.middleware import is_loopback_host
from fairseq_plugin.server.privacy import collect_warnings, redirect_warnings
from fairseq_plugin.server.service import Service
from fairseq_plugin.server.settings import API_KEY_VARIABLE, ServerSettings
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_UNQUEUED_CONNECTIONS = 1024
# A search needs the GIL between its kernels, and would leave its core idle for Python's default of 5 ms.
GIL_SWITCH_INTERVAL_SECONDS = 0.0002


def bind_socket(settings: ServerSettings) -> socket.socket:
    """Returns a socket that refuses connections until the server starts. Only loopback is allowed without a key."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        if settings.is_local_only and not is_loopback_host(str(address[0])):
            raise InputError(
                f"--host {settings.host} is not a loopback address, so other machines could use the server; "
                f"set {API_KEY_VARIABLE} or --api-key, or pass --allow-unauthenticated"
            )
        listener = socket.socket(family, socket_type, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {settings.host} and --port {settings.port}: {error}") from None
    return listener


def build_server(service: Service) -> uvicorn.Server:
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it logs bytes of a malformed body
    config = uvicorn.Config(
        build_app(service),
        access_log=False,  # a URL may hold text, an API key or a download token
        log_config=None,
        log_level="error",
        ws="none",
        server_header=False,
        limit_concurrency=service.settings.max_queue_size + MAX_UNQUEUED_CONNECTIONS,
    )
    return uvicorn.Server(config)


def run_server(service: Service, listener: socket.socket) -> None:
    """Serves until SIGTERM or SIGINT, and then finishes the requests in flight."""
    with redirect_warnings(), closing(service.workers), threadpool_limits(1, "blas"):
        with collect_warnings():
            service.warm_up()
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        server = build_server(service)
        # uvicorn raises the signal again after its shutdown, and the default action would give exit status 143.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        host, port = listener.getsockname()[:2]
        logger.info("serving %s on http://%s:%d", ", ".join(service.models), f"[{host}]" if ":" in host else host, port)
        server.run([listener])
