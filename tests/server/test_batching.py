"""Request batching, through HTTP, with a translator that blocks on demand."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from server_support import UppercaseTranslator, post_translation, serve_models, wait_until


def get_queue_size(client):
    return client.get("/health").json()["queue_size"]


@contextmanager
def queue_requests(client, model, texts):
    """Queues a request for each of `texts` behind a blocked batch. The list holds their responses after the block."""
    responses = []
    with ThreadPoolExecutor(len(texts) + 1) as pool:
        try:
            pool.submit(post_translation, client, "block")
            wait_until(lambda: model.batches)
            futures = []
            for text in texts:
                futures.append(pool.submit(post_translation, client, text))
                wait_until(lambda: get_queue_size(client) == len(futures))
            yield responses
        finally:
            model.release.set()
        responses += [future.result() for future in futures]


def send_queued_requests(model, texts, **options):
    with serve_models({"model": model}, **options) as client, queue_requests(client, model, texts) as responses:
        pass
    return responses


def test_concurrent_requests_share_one_batch():
    model = UppercaseTranslator()
    responses = send_queued_requests(model, ["un", ["deux", "trois"], "quatre\r\n\n  cinq\n"])
    translations = [response.json()["translatedText"] for response in responses]
    assert translations == ["UN", ["DEUX", "TROIS"], "QUATRE\r\n\n  CINQ\n"]
    assert model.batches[1:] == [["un", "deux", "trois", "quatre", "  cinq"]]


def test_long_request_does_not_delay_a_later_one():
    model = UppercaseTranslator()
    lines = [f"ligne {number}" for number in range(30)]
    responses = send_queued_requests(model, [lines, "court"], batch_size=4)
    assert model.batches[1] == [*lines[:3], "court"]
    assert max(map(len, model.batches)) == 4
    assert responses[0].json()["translatedText"] == [line.upper() for line in lines]


def test_failed_request_does_not_fail_its_batch_neighbours(caplog):
    responses = send_queued_requests(UppercaseTranslator(), ["un", "invalid", "deux", "crash confidentiel", "trois"])
    assert [response.status_code for response in responses] == [200, 400, 200, 500, 200]
    assert [response.json()["translatedText"] for response in responses[::2]] == ["UN", "DEUX", "TROIS"]
    assert responses[1].json() == {"error": "the line is invalid"}
    assert "KeyError" in caplog.text
    assert "confidentiel" not in caplog.text + responses[3].text


def test_warning_goes_only_to_the_client_whose_text_it_quotes(caplog):
    responses = send_queued_requests(UppercaseTranslator(), ["un", "warn 'un' confidentiel"])
    assert "warnings" not in responses[0].json()
    assert responses[1].json()["warnings"] == ["the translation of \"warn 'un' confidentiel\" was truncated"]
    assert "confidentiel" not in caplog.text


def test_full_queue_gives_429_and_recovers():
    model = UppercaseTranslator()
    with serve_models({"model": model}, max_queue_size=2) as client:
        with queue_requests(client, model, ["un", "deux"]) as responses:
            rejected = post_translation(client, "trois")
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
        assert [response.status_code for response in (*responses, post_translation(client, "trois"))] == [200] * 3


def test_disconnect_removes_the_request_from_the_queue():
    model = UppercaseTranslator()
    body = json.dumps({"q": "abandonné", "source": "fr", "target": "en"})
    request = f"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with serve_models({"model": model}) as client, queue_requests(client, model, ["un"]):
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(request.encode())
            wait_until(lambda: get_queue_size(client) == 2)
        wait_until(lambda: get_queue_size(client) == 1)
    assert model.batches == [["block"], ["un"]]


def test_workers_run_batches_concurrently():
    model = UppercaseTranslator()
    with serve_models({"model": model}, workers=2) as client, queue_requests(client, model, []):
        assert post_translation(client, "un").json() == {"translatedText": "UN"}


def test_continuous_requests_do_not_wait_for_a_worker_until_the_texts_fill_its_batch():
    model = UppercaseTranslator()
    model.supports_continuous_batching = True
    with serve_models({"model": model}, batch_size=2) as client, ThreadPoolExecutor(3) as pool:
        try:
            futures = [pool.submit(post_translation, client, "block")]
            wait_until(lambda: model.batches)
            assert post_translation(client, "un").json() == {"translatedText": "UN"}
            futures.append(pool.submit(post_translation, client, "block"))
            wait_until(lambda: len(model.batches) == 3)
            futures.append(pool.submit(post_translation, client, "deux"))
            wait_until(lambda: get_queue_size(client) == 1)
        finally:
            model.release.set()
        assert [future.result().json()["translatedText"] for future in futures] == ["BLOCK", "BLOCK", "DEUX"]
