"""The gateway's CPU for each embedding: `python -m benches.pooling`. Prints medians, and checks every reply."""

import argparse
import base64
import itertools
import json
import random
import statistics
from array import array

import uvloop

from benches.client import Response, post_all
from benches.gateways import model_dir
from benches.stage import Stage, staged
from benches.workloads import excerpt
from tests.support.pooling import EMBEDDER

EMBEDDINGS = 4096  # in a run
CHARACTERS = 400
CLIENTS = {1: 32, 256: 2}  # for each size of batch


def check(response: Response, batch: int, expected: array) -> None:
    data = response.parts()[0].get("data", [])
    vectors = [base64.b64decode(v) if isinstance(v := item["embedding"], str) else v for item in data]
    if len(vectors) != batch or any(array("f", vector) != expected for vector in vectors):
        raise RuntimeError(f"wrong reply ({response.status}): {b''.join(response.chunks)[:600]!r}")


async def measure(stage: Stage, texts: list[str], batch: int, encoding: str, expected: array) -> float:
    batches = (texts[start : start + batch] for start in range(0, len(texts), batch))
    bodies = [json.dumps({"input": inputs, "encoding_format": encoding}).encode() for inputs in batches]
    cpu = stage.gateway.cpu_seconds()
    responses = await post_all(stage.gateway.url, bodies, CLIENTS[batch], "/v1/embeddings")
    cpu = stage.gateway.cpu_seconds() - cpu
    for response in responses:
        check(response, batch, expected)
    return cpu / len(texts) * 1e6


async def run(runs: int, dimensions: int) -> None:
    draw, numbers = random.Random(0), itertools.count()
    vector = array("f", (draw.gauss(0, dimensions**-0.5) for _ in range(dimensions)))

    def new_texts() -> list[str]:
        return [f"{i}: {excerpt(i, CHARACTERS)}" for i in itertools.islice(numbers, EMBEDDINGS)]

    async with staged("ours", model_dir(EMBEDDER), embedding=vector.tolist()) as stage:
        print("| Batch | Encoding | CPU for an embedding, µs |\n|---|---|---|")
        for batch, encoding in itertools.product(CLIENTS, ("base64", "float")):
            costs = [await measure(stage, new_texts(), batch, encoding, vector) for _ in range(runs)]
            print(f"| {batch} | {encoding} | {statistics.median(costs):.0f} |")
    print(f"\nMedians of {runs} runs, with new texts of {CHARACTERS} characters and vectors of {dimensions} values.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--dimensions", type=int, default=1024, choices=(384, 768, 1024, 3072))
    arguments = parser.parse_args()
    uvloop.run(run(arguments.runs, arguments.dimensions))


if __name__ == "__main__":
    main()
