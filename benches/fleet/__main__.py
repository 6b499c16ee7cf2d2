"""Compares routing policies on a simulated fleet, and prints a Markdown table. docs/routing.md has the method."""

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

from benches.fleet.run import Outcome, Scenario, run
from benches.fleet.workloads import WORKLOADS
from benches.gateways import model_dir
from smg._core import POLICIES

ROUTERS = [*(f"ours:{policy}" for policy in POLICIES), "peer:cache_aware"]
COLUMNS = [
    "Workload",
    "Replicas",
    "Router",
    "Hit rate",
    "Of pooled",
    "p50 ms",
    "p99 ms",
    "Replies",
    "Refusals",
    "Stall ms",
]


def _row(scenario: Scenario, outcome: Outcome) -> list[object]:
    percentiles = statistics.quantiles(outcome.first_token_seconds, n=100)
    return [
        scenario.workload,
        scenario.replicas,
        f"{scenario.gateway} `{scenario.policy}`",
        f"{outcome.hit_rate:.1%}",
        f"{outcome.hit_rate / outcome.pooled_hit_rate:.1%}",
        round(percentiles[49] * 1000),
        round(percentiles[98] * 1000),
        len(outcome.first_token_seconds),
        outcome.refusals,
        round(outcome.stall_seconds * 1000),
    ]


def _print(cells: list[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benches.fleet", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--replicas", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--seconds", type=float, default=30, help="measured in each run, after the warm-up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    scenarios = [
        Scenario(workload, replicas, *router.split(":"), options.seconds, options.seed)
        for workload, replicas, router in itertools.product(options.workloads, options.replicas, options.routers)
    ]
    _print([*COLUMNS])
    _print(["---"] * len(COLUMNS))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        outcomes = pool.map(run, scenarios, itertools.repeat(model_dir()))
        for scenario, outcome in zip(scenarios, outcomes, strict=True):
            _print(_row(scenario, outcome))


if __name__ == "__main__":
    main()
