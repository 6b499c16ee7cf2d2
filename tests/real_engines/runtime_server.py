"""SGLang's real `sglang.runtime.v1` server, with a fake in the place of its Python half. It needs no GPU or torch."""

import importlib.util
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.support.gateway import free_port


class FakeHandle:
    """Records what the server decoded in `requests`, and answers each with `chunks`, the last one finished."""

    model_path, context = "fake", 8192

    def __init__(self):
        self.tokenizer_manager = SimpleNamespace(
            model_config=SimpleNamespace(context_len=self.context), server_args=SimpleNamespace()
        )
        self.requests: list[dict] = []
        self.aborted: list[tuple[str, bool]] = []
        self.chunks: list = []  # dicts with text, output_ids, embedding and meta_info, or bytes for the OpenAI RPCs
        self.status_code: int | None = None

    def submit_request(self, *, req_type, req_dict, chunk_callback, **_):
        self.requests.append(req_dict | {"type": req_type})
        self.answer(chunk_callback)

    def _submit_openai(self, *, json_body, chunk_callback, trace_headers=None, **_):
        self.requests.append({"json_body": bytes(json_body), "trace_headers": trace_headers})
        self.answer(chunk_callback, status_code=self.status_code)

    submit_openai_chat = submit_openai_complete = _submit_openai
    submit_openai_embed = submit_openai_classify = submit_openai_rerank = _submit_openai

    def answer(self, chunk_callback, **closing):
        *first, last = self.chunks
        for chunk in first:
            chunk_callback(chunk, finished=False)
        chunk_callback(last, finished=True, **closing)

    def abort(self, rid="", abort_all=False):
        self.aborted.append((rid, abort_all))

    def set_engine_state_changed_callback(self, callback):
        pass

    def is_pause(self):
        return False

    def health_check(self):
        return True

    def get_model_info(self):
        names = dict.fromkeys(("model_path", "served_model_name", "tokenizer_path"), self.model_path)
        return json.dumps(names | {"is_generation": True})

    def get_server_info(self):
        return json.dumps({"context_length": self.context})

    def list_models(self):
        return json.dumps([{"id": self.model_path, "root": "root", "parent": "parent", "max_model_len": self.context}])

    def tokenize(self, text, add_special_tokens=True):
        tokens = [1] * add_special_tokens + list(text.encode())
        return json.dumps({"tokens": tokens, "count": len(tokens), "max_model_len": self.context, "input_text": text})

    def detokenize(self, tokens):
        return json.dumps({"text": bytes(tokens).decode()})


@cache
def _extension():
    [path] = Path(os.environ["SMG_TEST_ENGINES"], "sglang-runtime").rglob("_grpc.*.so")
    spec = importlib.util.spec_from_file_location("_grpc", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@contextmanager
def sglang_server(handle: FakeHandle) -> Iterator[int]:
    """Serves on loopback, on the port that it yields."""
    port = free_port()
    server = _extension().start_server(host="127.0.0.1", port=port, runtime_handle=handle)
    try:
        yield port
    finally:
        server.shutdown()
