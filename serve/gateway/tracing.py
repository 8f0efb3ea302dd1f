"""Traces requests with OpenTelemetry, if the usual OTEL_ variables name where to send the spans.

A request's span has a child for each wait in the queue and for each attempt. No attribute holds a
prompt, an answer, a key or an error's message, which may quote a prompt.
"""

import os
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.util.types import AttributeValue

from headrace_core.version import VERSION
from serve.api.apis.api import Tokens
from serve.api.errors import ApiError
from serve.api.request_context import REQUEST_ID_HEADER, RequestContext
from serve.protocol import Route

_NO_SPAN = nullcontext()


@contextmanager
def open_tracer() -> Iterator[Tracer | None]:
    """Yields a tracer, or None if tracing is off. Afterwards it sends the last spans."""
    default_exporters = "otlp" if _variable("ENDPOINT") else ""
    if "otlp" not in os.environ.get("OTEL_TRACES_EXPORTER", default_exporters):
        yield None
        return
    # The SDK and its exporters take a fifth of a second to import.
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = (
        grpc.OTLPSpanExporter() if _variable("PROTOCOL") == "grpc" else http.OTLPSpanExporter()
    )
    resource = Resource.create({SERVICE_NAME: "headrace-gateway"})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("headrace", VERSION)
    finally:
        provider.shutdown()


class RequestTrace:
    """The spans of one request. Without a tracer, its methods do nothing."""

    def __init__(self, tracer: Tracer | None) -> None:
        self._tracer = tracer

    def request(self, ctx: RequestContext, route: Route) -> AbstractContextManager[object]:
        """Returns the span of the whole request, a child of the caller's if that sent one."""
        if not self._tracer:
            return _NO_SPAN
        operation = ctx.api.operations.get(ctx.path, "fetch_response")
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "headrace",
            "gen_ai.request.model": route.served_name,
            "headrace.service": route.key,
            "headrace.request_id": ctx.headers[REQUEST_ID_HEADER],
            "http.request.method": ctx.method,
        }
        name, parent = f"{operation} {route.served_name}", propagate.extract(ctx.headers)
        return _current(self._tracer.start_span(name, parent, SpanKind.SERVER, attributes))

    def child(self, name: str, replica_id: str = "") -> AbstractContextManager[object]:
        """Returns a span inside the current one. That of an attempt names its replica."""
        if not self._tracer:
            return _NO_SPAN
        kind = SpanKind.CLIENT if replica_id else SpanKind.INTERNAL
        attributes = {"headrace.replica": replica_id} if replica_id else None
        return _current(self._tracer.start_span(name, kind=kind, attributes=attributes))

    def inject(self, headers: MutableMapping[str, str]) -> None:
        """Makes the current span the parent of what a replica's engine traces."""
        if self._tracer:
            propagate.inject(headers)

    def record(self, key_name: str, tokens: Tokens, first_chunk_s: float | None) -> None:
        """Adds what is known at a request's end to its span."""
        if not self._tracer:
            return
        attributes: dict[str, AttributeValue] = {
            "headrace.key_name": key_name,
            "gen_ai.usage.input_tokens": tokens.prompt,
            "gen_ai.usage.cache_read.input_tokens": tokens.cached,
            "gen_ai.usage.output_tokens": tokens.completion,
        }
        if first_chunk_s is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = first_chunk_s
        trace.get_current_span().set_attributes(attributes)


@contextmanager
def _current(span: Span) -> Iterator[None]:
    with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except Exception as error:
            cause = type(error).__name__
            if isinstance(error, ApiError):
                cause = error.code or str(error.status)
            span.set_attribute("error.type", cause)
            span.set_status(StatusCode.ERROR)
            raise


def _variable(name: str) -> str:
    """Returns an exporter's setting for traces, or else that for all signals."""
    specific, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return os.environ.get(specific) or os.environ.get(general, "")
