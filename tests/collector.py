"""An OpenTelemetry collector on loopback, which keeps the spans that it is sent over OTLP's HTTP protocol."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.waiting import eventually


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies = []
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        self.environment["OTEL_BSP_SCHEDULE_DELAY"] = "200"

    def trace(self, trace_id, *names):
        """Waits until a trace has spans of these names. Returns them all, oldest first, each with its pid."""

        def spans():
            found = [
                (span, attributes(process.resource)["process.pid"])
                for body in self.bodies
                for process in ExportTraceServiceRequest.FromString(body).resource_spans
                for scope in process.scope_spans
                for span in scope.spans
                if span.trace_id.hex() == trace_id
            ]
            return set(names) <= {span.name for span, _ in found} and found

        return sorted(eventually(spans), key=lambda pair: pair[0].start_time_unix_nano)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


def attributes(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return list(map(plain, inner.values)) if value.HasField("array_value") else inner

    return {pair.key: plain(pair.value) for pair in holder.attributes}


def traceparent(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-00000000000000ab-{flags}"}
