"""The gateway's CPU for each token streamed over gRPC, beside HTTP: `python -m benches.grpc_stream`."""

import argparse
import asyncio
import json
import statistics
from dataclasses import replace

import grpc
import uvloop

from benches.client import Response, is_same_text, post_all
from benches.gateways import free_port, model_dir
from benches.stage import Stage, staged
from benches.workloads import HEADLINE, Workload, excerpt
from smg.protos import runtime

# Few enough streams for grpcio's client to keep up, since tokens that wait for it are joined into one message.
LOADS = {
    "paced": replace(HEADLINE["stream"], clients=32, requests=32),
    "flood": HEADLINE["flood"],
}


async def call_all(target: str, rpc: str, requests: list[bytes], clients: int) -> list[list[bytes]]:
    queue, replies = iter(requests), list[list[bytes]]()
    async with grpc.aio.insecure_channel(target) as channel:
        call = channel.unary_stream(f"/sglang.runtime.v1.SglangService/{rpc}")

        async def work() -> None:
            for request in queue:
                replies.append([message async for message in call(request, timeout=300)])

        await asyncio.gather(*(work() for _ in range(clients)))
    return replies


def request_for(rpc: str, load: Workload, i: int) -> bytes:
    if rpc == "ChatComplete":
        return runtime.OpenAIRequest(json_body=load.body(i)).SerializeToString()
    sampling = {"max_new_tokens": load.tokens, "stop": json.loads(load.body(i))["stop"]}
    return runtime.TextGenerateRequest(text=excerpt(i, 400), stream=True, sampling_params=sampling).SerializeToString()


def check(rpc: str, messages: list[bytes], expected: str) -> None:
    if rpc == "ChatComplete":
        events = (runtime.OpenAIStreamChunk.FromString(message).json_chunk for message in messages)
        Response(chunks=[b"data:%s\n" % event for event in events if event]).check(expected)
    elif not is_same_text(text := runtime.TextGenerateResponse.FromString(messages[-1]).text, expected):
        raise RuntimeError(f"wrong reply: {text!r}")


async def measure(stage: Stage, target: str, api: str, load: Workload) -> tuple[float, float]:
    """The CPU for a token, in µs, and the tokens in a message."""
    stage.engine.step_seconds = load.step_seconds
    tokens, expected = load.requests * load.tokens, stage.expected(load.tokens)
    requests = [load.body(i) if api == "HTTP" else request_for(api, load, i) for i in range(load.requests)]
    cpu = stage.gateway.cpu_seconds()
    if api == "HTTP":
        responses = await post_all(stage.gateway.url, requests, load.clients)
        cpu = stage.gateway.cpu_seconds() - cpu
        for response in responses:
            response.check(expected)
        return cpu / tokens * 1e6, tokens / sum(len(response.parts()) for response in responses)
    replies = await call_all(target, api, requests, load.clients)
    cpu = stage.gateway.cpu_seconds() - cpu
    for messages in replies:
        check(api, messages, expected)
    return cpu / tokens * 1e6, tokens / sum(map(len, replies))


async def run(runs: int) -> None:
    async with staged("ours", model_dir(), "--grpc-port", str(port := free_port())) as stage:
        print("| Workload | API | CPU for a token, µs | Tokens in a message |\n|---|---|---|---|")
        for name, load in LOADS.items():
            for api in ("HTTP", "ChatComplete", "TextGenerate"):
                results = [await measure(stage, f"127.0.0.1:{port}", api, load) for _ in range(runs)]
                cpu, joined = map(statistics.median, zip(*results, strict=True))
                print(f"| {name}, {load.clients} streams | {api} | {cpu:.3g} | {joined:.3g} |")
    print(f"\nMedians of {runs} runs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    uvloop.run(run(parser.parse_args().runs))


if __name__ == "__main__":
    main()
