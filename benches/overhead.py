"""What a gateway costs: `python -m benches.overhead [--peer]`. Prints a table of medians, and checks every reply."""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import uvloop

from benches.chart import bars
from benches.client import post_all
from benches.stage import Stage, staged
from benches.workloads import HEADLINE, WORKLOADS, Workload


class Cost(NamedTuple):
    cpu_us: float  # for a token or for a request, as the workload says
    median_ms: float
    resident_mb: float


async def measure(load: Workload, stage: Stage) -> Cost:
    stage.engine.step_seconds = 0.0
    await post_all(stage.gateway.url, [load.body(0)], 1)
    check_request(load, stage)

    stage.engine.step_seconds = load.step_seconds
    bodies = [load.body(i + 1) for i in range(load.requests)]
    cpu = stage.gateway.cpu_seconds()
    responses = await post_all(stage.gateway.url, bodies, load.clients)
    cpu = stage.gateway.cpu_seconds() - cpu
    expected = stage.expected(load.tokens)
    for response in responses:
        response.check(expected)
    units = load.requests * (load.tokens if load.per_token else 1)
    latency = statistics.median(response.seconds for response in responses)
    return Cost(cpu / units * 1e6, latency * 1e3, stage.gateway.resident_mb())


def check_request(load: Workload, stage: Stage) -> None:
    request, messages = stage.engine.last_request, load.prompt(0)
    if load is HEADLINE["image"]:  # 1920x1080 fits 1,003,520 pixels as 1312x736, which is 82x46 patches
        if list(request.mm_inputs.pixel_values.shape) != [82 * 46, 1536]:
            raise RuntimeError(f"wrong pixel tensor {request.mm_inputs.pixel_values.shape}")
    elif "tools" not in load.options and load.scheme == "grpc":
        text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        if request.tokenized.input_ids != stage.tokenizer.encode(text + "<|im_start|>assistant\n").ids:
            raise RuntimeError("wrong prompt ids")


_setting = attrgetter("model", "flags", "scheme")


async def run(gateways: list[str], names: list[str], runs: int) -> dict[tuple[str, str], Cost]:
    """Workloads that need the same gateway share it, one after another."""
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    for _, gateway in itertools.product(range(runs), gateways):
        # The peer passes an HTTP worker's text on as it is, which is another job.
        fair = [name for name in names if gateway == "ours" or WORKLOADS[name].scheme == "grpc"]
        for (model, flags, scheme), group in itertools.groupby(fair, lambda name: _setting(WORKLOADS[name])):
            async with staged(gateway, model(), *flags, scheme=scheme) as stage:
                for name in group:
                    costs[name, gateway].append(await measure(WORKLOADS[name], stage))
    return {key: Cost(*map(statistics.median, zip(*all_runs, strict=True))) for key, all_runs in costs.items()}


def report(costs: dict[tuple[str, str], Cost], gateways: list[str], names: list[str]) -> None:
    who = " / ".join(gateways)
    print(
        f"| Workload | CPU, µs ({who}) | Peer's over ours | Median latency, ms | Resident, MB |\n|---|---|---|---|---|"
    )
    for name in names:
        load, row = WORKLOADS[name], [costs[name, gateway] for gateway in gateways if (name, gateway) in costs]
        cpu, latency, resident = (" / ".join(map(_rounded, column)) for column in zip(*row, strict=True))
        ratio = f"{row[1].cpu_us / row[0].cpu_us:.1f}" if len(row) > 1 else ""
        unit = "token" if load.per_token else "request"
        print(f"| `{name}`: {load.about} | {cpu} a {unit} | {ratio} | {latency} | {resident} |")


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="store_true", help="also install and measure the Rust gateway")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", type=Path, help="with --peer, draw the headline ratios in this SVG file")
    arguments = parser.parse_args()
    if arguments.chart and not (arguments.peer and HEADLINE.keys() & arguments.workloads):
        parser.error("--chart needs --peer and a headline workload")
    gateways, names, started = ["ours", "peer"][: 1 + arguments.peer], arguments.workloads, time.monotonic()
    costs = uvloop.run(run(gateways, names, arguments.runs))
    report(costs, gateways, names)
    print(f"\nMedians of {arguments.runs} runs, which took {time.monotonic() - started:.0f} s.")
    if arguments.chart:
        ratios = {name: costs[name, "peer"].cpu_us / costs[name, "ours"].cpu_us for name in names if name in HEADLINE}
        arguments.chart.write_text(bars("The peer's CPU over ours (longer is better; the line is parity)", ratios))


if __name__ == "__main__":
    main()
