"""An OpenTelemetry collector on loopback, over HTTP and gRPC, built on the published protos."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server


def attributes(message) -> dict:
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


class Collector:
    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if is_known := self.path == "/v1/traces":
                    exports.append(otlp.ExportTraceServiceRequest.FromString(body))
                self.send_response_only(200 if is_known else 404)
                self.end_headers()

        self._http, self._grpc = ThreadingHTTPServer(("127.0.0.1", 0), Handler), grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0).wait()

    def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    @property
    def spans(self) -> list:
        scopes = (scope for export in self.exports for each in export.resource_spans for scope in each.scope_spans)
        return [span for scope in scopes for span in scope.spans]
