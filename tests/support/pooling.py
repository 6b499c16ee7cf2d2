"""Scripted engines for pooling models, and those models' files."""

import json
import shutil
import tempfile
import threading
from functools import cache
from pathlib import Path

from tests.support.engines import Sglang, Vllm
from tests.support.models import WEIGHTS, hub_dir

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_SCRATCH = tempfile.TemporaryDirectory(prefix="smg-heads-")


@cache
def with_head(*labels: str, problem_type: str | None = None) -> str:
    """The embedder's files, with a config that gives it these labels."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    shutil.copytree(hub_dir(EMBEDDER), folder, dirs_exist_ok=True, ignore=WEIGHTS)
    head = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    head["problem_type"] = problem_type
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | head))
    return str(folder)


class _Pools:
    """Answers `vector(ids)`, once `gate` is open. By default that is [tokens, second id, -2], cut to the labels."""

    def __init__(self, name, labels=(), problem_type=None, **options):
        self.width = len(labels) or 3
        folder = with_head(*labels, problem_type=problem_type) if labels else hub_dir(EMBEDDER)
        super().__init__(name, folder, generates=False, **options)

    def reset(self):
        super().reset()
        self.vector = lambda ids: [len(ids), ids[1], -2][: self.width]
        self.gate = threading.Event()
        self.gate.set()

    def Embed(self, request, context):
        self.requests.append(request)
        self.metadata = dict(context.invocation_metadata())
        if self.script.fail:
            context.abort(self.script.fail, self.script.fail_detail)
        with self.lock:
            self.running += 1
        try:
            while context.is_active() and not self.gate.wait(0.02):
                pass
            return self.pb.EmbedResponse(embedding=self.vector(list(request.tokenized.input_ids)))
        finally:
            with self.lock:
                self.running -= 1


class PoolingSglang(_Pools, Sglang):
    pass


class PoolingVllm(_Pools, Vllm):
    pass
