"""Clients of the three dialects, made of the published stubs alone."""

import asyncio
import itertools
import threading
import time
from contextlib import AsyncExitStack, contextmanager

import grpc
import pytest
import torch
from smg_grpc_proto.generated import (
    sglang_scheduler_pb2,
    sglang_scheduler_pb2_grpc,
    trtllm_service_pb2,
    trtllm_service_pb2_grpc,
    vllm_engine_pb2,
    vllm_engine_pb2_grpc,
)

from smg.local.dialects.sglang import Sglang
from smg.local.dialects.trtllm import Trtllm
from smg.local.dialects.vllm import Vllm
from smg.local.engine import Engine
from smg.local.server import serving

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALECTS = ["sglang", "vllm", "trtllm"]
_ids = itertools.count()


class Client:
    """Options go by vLLM's names and default to greedy. `extra` holds fields of the request itself."""

    def __init__(self, address, engine=None):
        self.channel = grpc.insecure_channel(address)
        self.stub, self.engine = self.stub_type(self.channel), engine

    def start(self, prompt, max_tokens=4, stream=True, request_id=None, extra=None, temperature=0, **options):
        fields = self.fields(prompt, max_tokens, stream, {"temperature": temperature, **options})
        request = self.pb.GenerateRequest(request_id=request_id or f"{next(_ids):08}", **fields | (extra or {}))
        return self.stub.Generate(request, timeout=200)

    def run(self, *args, **options):
        """The chunks and the completes."""
        responses = list(self.start(*args, **options))
        return [[getattr(each, kind) for each in responses if each.HasField(kind)] for kind in ("chunk", "complete")]

    def whole(self, *args, **options):
        [], [complete] = self.run(*args, stream=False, **options)
        return complete

    def ids(self, *args, **options):
        return self.output(self.whole(*args, **options))

    def output(self, complete):
        return list(complete.output_ids)

    def abort(self, request_id):
        return self.stub.Abort(self.pb.AbortRequest(request_id=request_id))

    def embed(self, ids, **fields):
        return self.stub.Embed(self.pb.EmbedRequest(tokenized={"input_ids": ids}, **fields))

    def info(self):
        return self.stub.GetModelInfo(self.pb.GetModelInfoRequest())

    def server_info(self):
        return self.stub.GetServerInfo(self.pb.GetServerInfoRequest())


class SglangClient(Client):
    pb, stub_type = sglang_scheduler_pb2, sglang_scheduler_pb2_grpc.SglangSchedulerStub

    def fields(self, prompt, max_tokens, stream, options):
        names = {"min_tokens": "min_new_tokens", "grammar": "ebnf_grammar"}
        params = {names.get(name, name): value for name, value in options.items()}
        params["logit_bias"] = {str(token): bias for token, bias in params.get("logit_bias", {}).items()}
        top, prompt_top = params.pop("logprobs", None), params.pop("prompt_logprobs", None)
        return {
            "tokenized": {"input_ids": prompt},
            "sampling_params": {"max_new_tokens": max_tokens, **params},
            "stream": stream,
            "return_logprob": top is not None,
            "top_logprobs_num": top,
            "logprob_start_len": -1 if prompt_top is None else 0,
        }


class VllmClient(Client):
    pb, stub_type = vllm_engine_pb2, vllm_engine_pb2_grpc.VllmEngineStub

    def fields(self, prompt, max_tokens, stream, options):
        params = {"max_tokens": max_tokens, **options}
        return {"tokenized": {"input_ids": prompt}, "sampling_params": params, "stream": stream}

    def abort(self, request_id):
        return self.stub.Abort(self.pb.AbortRequest(request_ids=[request_id]))


class TrtllmClient(Client):
    pb, stub_type = trtllm_service_pb2, trtllm_service_pb2_grpc.TrtllmServiceStub

    def fields(self, prompt, max_tokens, stream, options):
        def taken(*names):
            return {name: options.pop(name) for name in names if name in options}

        fields = taken("stop", "stop_token_ids", "ignore_eos") | {"output_config": taken("logprobs", "prompt_logprobs")}
        for kind, guide in taken("json_schema", "regex", "grammar", "structural_tag").items():
            kind = "ebnf_grammar" if kind == "grammar" else kind
            fields["guided_decoding"] = {"guide_type": f"GUIDE_TYPE_{kind.upper()}", "guide": guide}
        return fields | {
            "tokenized": {"input_token_ids": prompt},
            "sampling_config": {"num_return_sequences": options.pop("n", 0), **options},
            "max_tokens": max_tokens,
            "streaming": stream,
        }

    def output(self, complete):
        return list(complete.output_token_ids)

    def embed(self, ids):
        return self.stub.Embed(self.pb.EmbedRequest(tokenized={"input_token_ids": ids}))


@contextmanager
def served(model, max_batch_size=8, max_queued=64):
    """A client for each dialect, all of one engine on a loop of its own."""
    engine = Engine(model, max_batch_size, max_queued)
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def on_loop(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    pairs = zip(DIALECTS, (Sglang, Vllm, Trtllm), (SglangClient, VllmClient, TrtllmClient), strict=True)
    clients = {
        name: client(on_loop(stack.enter_async_context(serving(dialect(engine, "served"), "127.0.0.1", 0))), engine)
        for name, dialect, client in pairs
    }
    try:
        yield clients
    finally:
        for client in clients.values():
            client.channel.close()
        on_loop(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextmanager
def refused(words, code=grpc.StatusCode.INVALID_ARGUMENT):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value.details()


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def streamed_ids(responses):
    return [token for response in responses for token in response.chunk.token_ids]


def chat_ids(model, text):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def generated(network, prompt, count, **inputs):
    """transformers' own greedy continuation."""
    ids = torch.tensor([prompt])
    inputs = {"attention_mask": torch.ones_like(ids), **inputs}
    return network.generate(ids, do_sample=False, max_new_tokens=count, **inputs)[0, len(prompt) :].tolist()


def wire(tensor, field="data"):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return {field: data, "shape": tensor.shape, "dtype": str(tensor.dtype).removeprefix("torch.")}
