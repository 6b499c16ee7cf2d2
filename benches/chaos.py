"""Kills and restarts workers at random under 200 streams, and checks every token: `python -m benches.chaos`."""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
from collections import Counter
from collections.abc import Iterator
from multiprocessing.synchronize import Event

import httpx
import uvloop
from tokenizers import Tokenizer

from benches.client import Client
from benches.fast_engine import FastEngine
from benches.gateways import MODEL, free_port, gateway, model_dir

WORKERS, CLIENTS, LEAVING = 4, 200, 0.05
_TEXT = "".join(f"{number} é東🙂 " for number in range(60))  # no two places alike, so a slip shows
_PROCESSES = multiprocessing.get_context("forkserver")


def work(port: int, folder: str, reply: list[int], listening: Event) -> None:
    async def serve() -> None:
        engine = FastEngine(MODEL, folder, reply)
        engine.step_seconds, engine.resumes = 0.005, True
        asyncio.get_running_loop().call_later(0.05, listening.set)
        await engine.serve(port)

    uvloop.run(serve())


class Chaos:
    def __init__(self, seed: int) -> None:
        self.seed, self.folder = seed, model_dir()
        self.tokenizer = Tokenizer.from_file(f"{self.folder}/tokenizer.json")
        self.reply = self.tokenizer.encode(_TEXT).ids
        self.ports = [free_port() for _ in range(WORKERS)]
        self.alive: dict[int, multiprocessing.process.BaseProcess] = {}
        self.counts = Counter[str]()

    async def start(self, port: int) -> None:
        listening = _PROCESSES.Event()
        self.alive[port] = _PROCESSES.Process(target=work, args=(port, self.folder, self.reply, listening), daemon=True)
        await asyncio.to_thread(self.alive[port].start)
        await asyncio.to_thread(listening.wait, 60)

    def kill(self, port: int) -> None:
        process = self.alive.pop(port)
        process.kill()
        process.join()

    async def wreak(self, done: asyncio.Event) -> None:
        rng = random.Random(self.seed)
        while not done.is_set():
            port = rng.choice(self.ports)
            if port not in self.alive:
                await self.start(port)
            elif len(self.alive) > 1:
                self.kill(port)
                self.counts["kills"] += 1
            await asyncio.sleep(rng.uniform(0.05, 0.3))

    async def ask(self, url: str, numbers: Iterator[int]) -> None:
        client = await Client.connect(url)
        for number in numbers:
            rng = random.Random(f"{self.seed} {number}")
            start, count, leaves = rng.randint(1, 300), rng.randint(1, 100), rng.random() < LEAVING
            body = {"prompt": self.reply[:start], "max_tokens": count, "stream": True, "return_token_ids": True}
            body["stream_options"] = {"include_usage": True}
            try:
                answered = client.post("/v1/completions", json.dumps(body).encode())
                parts = (await asyncio.wait_for(answered, rng.uniform(0, 0.3) if leaves else 120)).parts()
            except TimeoutError:
                self.counts["left" if leaves else "lost"] += 1
                client.leave()
                client = await Client.connect(url)
            else:
                self.counts[self.verdict(parts, start, count)] += 1
        client.leave()

    def verdict(self, parts: list[dict], start: int, count: int) -> str:
        if "error" in parts[-1]:
            print(parts[-1], file=sys.stderr)
            return "lost"
        choices, expected = [choice for part in parts for choice in part["choices"]], self.reply[start : start + count]
        usage = parts[-1]["usage"]
        is_right = (
            [token for choice in choices for token in choice["token_ids"]] == expected
            # A prompt may end inside a character, which the reply then completes.
            and self.tokenizer.decode(expected).strip("\ufffd") in "".join(choice["text"] for choice in choices)
            and (usage["prompt_tokens"], usage["completion_tokens"]) == (start, count)
        )
        return "right" if is_right else "wrong"

    async def run(self, requests: int) -> None:
        await asyncio.gather(*map(self.start, self.ports))
        with gateway("ours", self.folder, [f"grpc://127.0.0.1:{port}" for port in self.ports]) as started:
            await asyncio.to_thread(started.wait_until_serving)
            await asyncio.sleep(1)  # a request can wait only for workers that the gateway has met
            wreaking = asyncio.create_task(self.wreak(done := asyncio.Event()))
            numbers = iter(range(requests))
            await asyncio.gather(*(self.ask(started.url, numbers) for _ in range(CLIENTS)))
            done.set()
            await wreaking
            await asyncio.sleep(1)
            workers = httpx.get(f"{started.url}/workers", trust_env=False).json()["workers"]
            self.counts["load"] = sum(worker["load"] for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Not this module itself: each worker runs it as its main one, and runpy warns if it is loaded already.
    _PROCESSES.set_forkserver_preload(["benches.client", "benches.fast_engine", "benches.gateways", "tokenizers"])
    chaos = Chaos(arguments.seed)
    uvloop.run(chaos.run(arguments.requests))
    print(json.dumps({name: chaos.counts[name] for name in ("right", "left", "wrong", "lost", "load", "kills")}))
    sys.exit(any(chaos.counts[name] for name in ("wrong", "lost", "load")))


if __name__ == "__main__":
    main()
