"""LibreTranslate's /translate."""

import asyncio
import re

from fastapi import APIRouter

from fairseq_plugin.backends.search_pool import SearchPool
from fairseq_plugin.documents.files import DocumentFile
from fairseq_plugin.documents.formats import load_document_class
from fairseq_plugin.server.batching import Operation, Outcome
from fairseq_plugin.server.detection import detect_source_language, extract_plain_text
from fairseq_plugin.server.directions import Route
from fairseq_plugin.server.parameters import (
    FORM_TYPE,
    JSON_TYPE,
    AuthenticatedParameters,
    convert_to_list,
    describe_body,
    validate_parameters,
)
from fairseq_plugin.server.schemas import Detection, TranslateRequest, TranslateResponse
from fairseq_plugin.server.service import CurrentService, Service

router = APIRouter(tags=["LibreTranslate"])

_NONBLANK_LINE = re.compile(r"(?<![^\r\n])[^\S\r\n]*+\S[^\r\n]*")


@router.post("/translate", openapi_extra=describe_body(TranslateRequest, JSON_TYPE, FORM_TYPE))
async def translate_texts(service: CurrentService, parameters: AuthenticatedParameters) -> TranslateResponse:
    """Translates a text or a list of texts."""
    request = validate_parameters(TranslateRequest, parameters)
    texts = convert_to_list(request.q)
    names = service.list_translators(request.model)
    detections: list[Detection] = []
    if request.source == "auto":
        expected_languages = service.directions.list_sources(request.target, names)
        detections = await asyncio.to_thread(_detect_languages, texts, request.format, expected_languages)
    sources = [detection["language"] for detection in detections] or [request.source] * len(texts)
    routes = {source: service.directions.find_route(source, request.target, names) for source in dict.fromkeys(sources)}

    candidates = [[text] for text in texts]  # the translation of each text, and then its alternatives
    warnings = []
    for source, route in routes.items():
        if route:
            indices = [index for index, other in enumerate(sources) if other == source]
            outcome = await _submit_texts(service, route, [texts[index] for index in indices], request)
            warnings += outcome.warnings
            for index, result in zip(indices, outcome.results, strict=True):
                candidates[index] = result

    is_list = isinstance(request.q, list)
    response = TranslateResponse(translatedText=[best for best, *_ in candidates] if is_list else candidates[0][0])
    if request.source == "auto":
        response["detectedLanguage"] = detections if is_list else detections[0]
    if request.alternatives:
        response["alternatives"] = [others for _, *others in candidates] if is_list else candidates[0][1:]
    if warnings:
        response["warnings"] = list(dict.fromkeys(warnings))
    return response


def _detect_languages(texts: list[str], text_format: str, expected_languages: list[str]) -> list[Detection]:
    if text_format == "html":
        texts = [extract_plain_text(DocumentFile(text, load_document_class("html"), "q")) for text in texts]
    return [detect_source_language(text, expected_languages) for text in texts]


async def _submit_texts(service: Service, route: Route, texts: list[str], request: TranslateRequest) -> Outcome:
    """Each result is a list of translations, best first."""
    if request.format == "html":
        return await service.batcher.submit(Operation(_translate_html, (route,), is_batchable=False), texts)
    if request.alternatives:
        return await service.batcher.submit(Operation(_translate_nbest, (route, request.alternatives + 1)), texts)
    # As lines, a long text is spread over the workers, and shares their batches with other requests.
    lines = list(dict.fromkeys(line for text in texts for line in _NONBLANK_LINE.findall(text)))
    pool = service.workers.search_pool if route.model in service.continuous_models else None
    outcome = await service.batcher.submit(Operation(_translate_lines, (route, pool), is_continuous=bool(pool)), lines)
    translations = dict(zip(lines, outcome.results, strict=True))
    results = [[_NONBLANK_LINE.sub(lambda match: translations[match[0]], text)] for text in texts]
    return Outcome(results, outcome.warnings)


def _translate_lines(lines: list[str], route: Route, search_pool: SearchPool | None) -> list[str]:
    return route.model.translate(lines, search_pool=search_pool, **route.language_options)


def _translate_nbest(texts: list[str], route: Route, nbest: int) -> list[list[str]]:
    results = route.model.translate(texts, json=True, nbest=nbest, **route.language_options)
    return [[entry["translation"] for entry in (result, *result["alternatives"])] for result in results]


def _translate_html(texts: list[str], route: Route) -> list[list[str]]:
    return [[route.model.translate_document(text, "html", **route.language_options)] for text in texts]
