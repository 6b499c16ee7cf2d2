"""A gateway on one core, in front of a fast engine that shares another with the clients."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenizers import Tokenizer

from benches.fast_engine import FastEngine
from benches.fast_http_engine import FastHttpEngine
from benches.gateways import MODEL, Gateway, free_port, gateway
from benches.workloads import REPLY
from tests.support.models import qwen3_vl_dir

_CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Stage:
    gateway: Gateway
    engine: FastEngine
    tokenizer: Tokenizer

    def expected(self, tokens: int) -> str:
        return self.tokenizer.decode(self.engine.reply[:tokens])


@asynccontextmanager
async def staged(
    name: str,
    model_dir: str,
    *flags: str,
    reply: str = REPLY,
    scheme: str = "grpc",
    embedding: list[float] | None = None,
) -> AsyncIterator[Stage]:
    os.sched_setaffinity(0, {_CORES[-1]})
    tokenizer = Tokenizer.from_file(f"{model_dir}/tokenizer.json")
    ids, sees = tokenizer.encode(reply).ids, model_dir == qwen3_vl_dir()
    engine = FastEngine(MODEL, model_dir, ids, sees) if scheme == "grpc" else FastHttpEngine(MODEL, model_dir, ids)
    if embedding:
        engine.pool_instead(embedding)
    serving = asyncio.create_task(engine.serve(port := free_port()))
    try:
        with gateway(name, model_dir, [f"{scheme}://127.0.0.1:{port}"], *flags, core=_CORES[0]) as started:
            await asyncio.to_thread(started.wait_until_serving, pools=bool(embedding))
            yield Stage(started, engine, tokenizer)
    finally:
        serving.cancel()
