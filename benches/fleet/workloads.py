"""Seeded traffic. Conversations start at random times whatever the fleet does, and each turn awaits the last reply."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

REPLY_TOKENS = 32
MEAN_THINK_SECONDS = 2.0


@dataclass(frozen=True)
class Turn:
    pause: float  # since the run started, or since the last reply ended
    words: list[str]
    replica: int  # any number: a load balancer with no affinity picks the gateway


@dataclass(frozen=True)
class Conversation:
    system: list[str]
    turns: list[Turn]


@dataclass(frozen=True)
class Workload:
    starts_per_second: float
    turns: tuple[int, int]
    first_words: tuple[int, int]
    system_words: int
    system_shares: Sequence[float]
    later_words: tuple[int, int] = (100, 400)

    def conversations(self, vocabulary: Sequence[str], seconds: float, seed: int) -> Iterator[Conversation]:
        rng = random.Random(seed)

        def turn(pause: float, words: tuple[int, int]) -> Turn:
            return Turn(pause, rng.choices(vocabulary, k=rng.randint(*words)), rng.getrandbits(16))

        systems = [rng.choices(vocabulary, k=self.system_words) for _ in self.system_shares]
        start = 0.0
        while (start := start + rng.expovariate(self.starts_per_second)) < seconds:
            pauses = [rng.expovariate(1 / MEAN_THINK_SECONDS) for _ in range(rng.randint(*self.turns) - 1)]
            turns = [turn(start, self.first_words), *(turn(pause, self.later_words) for pause in pauses)]
            yield Conversation(rng.choices(systems, self.system_shares)[0], turns)


WORKLOADS = {
    "conversations": Workload(6, turns=(3, 8), first_words=(600, 1800), system_words=24, system_shares=[1]),
    "hot_prompts": Workload(15, turns=(1, 3), first_words=(100, 400), system_words=4000, system_shares=[55, 25, 12, 8]),
}
