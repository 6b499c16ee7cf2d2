"""What the engine is asked and what it answers, in no dialect's words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from smg.errors import invalid

MAX_CHOICES = 128
_MAX_TOP_LOGPROBS = 128


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # off
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Stops:
    max_tokens: int | None = None  # as many as the context has room for
    min_tokens: int = 0
    ignore_eos: bool = False
    token_ids: frozenset[int] = frozenset()
    strings: Sequence[str] = ()
    strings_as_tokens: bool = False  # a string matches only as the tokens that it encodes to


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    text: str


JSON_OBJECT = Constraint("json_schema", '{"type": "object"}')


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    stops: Stops = field(default_factory=Stops)
    n: int = 1
    logprobs: int | None = None  # how many alternatives go with each token's own logprob
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # prepared images; the prompt is expanded
    images: Sequence[bytes] = ()  # image files; the prompt holds one marker for each


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    matched_tokens: int = 0  # how many of the last tokens are the stop itself, where that is known


@dataclass(frozen=True)
class Step:
    """One choice's progress: a token, its end, or both."""

    index: int
    token: Token | None
    finish: Finish | None = None


@dataclass
class Reply:
    """One choice so far."""

    index: int
    prompt_tokens: int
    prompt_logprobs: Sequence[Token]
    tokens: list[Token] = field(default_factory=list)


def check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise invalid(name, f"holds the id {token}, but ids run from 0 to {vocab_size - 1}")


def check_input(ids: Sequence[int], vocab_size: int, limit: int) -> None:
    if not ids:
        raise invalid("tokenized", "must hold at least one token id")
    if len(ids) > limit:
        raise invalid("tokenized", f"has {len(ids)} tokens, but the model takes at most {limit}")
    check_ids("tokenized", ids, vocab_size)


def check_options(request: Request, vocab_size: int) -> None:
    sampling, stops = request.sampling, request.stops
    for name, value, low, high in (
        ("temperature", sampling.temperature, 0, math.inf),
        ("top_p", sampling.top_p, 0, 1),
        ("top_k", sampling.top_k, 0, math.inf),
        ("min_p", sampling.min_p, 0, 1),
        ("frequency_penalty", sampling.frequency_penalty, -2, 2),
        ("presence_penalty", sampling.presence_penalty, -2, 2),
        ("repetition_penalty", sampling.repetition_penalty, 0, math.inf),
        ("n", request.n, 1, MAX_CHOICES),
        ("logprobs", request.logprobs or 0, 0, _MAX_TOP_LOGPROBS),
        ("prompt_logprobs", request.prompt_logprobs or 0, 0, _MAX_TOP_LOGPROBS),
        ("min_tokens", stops.min_tokens, 0, math.inf if stops.max_tokens is None else stops.max_tokens),
    ):
        if not (math.isfinite(value) and low <= value <= high):
            bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise invalid(name, f"must be {bounds}, not {value:g}")
    for name, value in (("top_p", sampling.top_p), ("repetition_penalty", sampling.repetition_penalty)):
        if value == 0:
            raise invalid(name, "must be above 0")
    if not all(map(math.isfinite, sampling.logit_bias.values())):
        raise invalid("logit_bias", "must hold finite numbers")
    if "" in stops.strings:
        raise invalid("stop", "holds an empty string")
    check_ids("logit_bias", sampling.logit_bias, vocab_size)
    check_ids("stop_token_ids", stops.token_ids, vocab_size)
