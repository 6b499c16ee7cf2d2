"""One choice of a request: what it may say next, and when it ends."""

import torch
from torch import Tensor

from smg.errors import invalid
from smg.local.grammar import Grammar
from smg.local.request import Finish, Request, Step
from smg.local.sampling import Sampler, scored
from smg.local.vocabulary import Vocabulary


class Choice:
    def __init__(self, request: Request, index: int, room: int, vocabulary: Vocabulary, grammar: Grammar | None):
        stops = request.stops
        self.index = index
        self.tokens: list[int] = []
        self._request, self._grammar = request, grammar
        self._sampler = Sampler(request.sampling, request.prompt, index)
        self._limit = room if stops.max_tokens is None else min(stops.max_tokens, room)
        # A grammar has nothing to allow after its end, so there the end token counts whatever was asked.
        self._ends = stops.token_ids | set(() if stops.ignore_eos and not grammar else vocabulary.eos_ids)
        self._strings = (_TokenStops if stops.strings_as_tokens else _TextStops)(request, vocabulary)

    def advance(self, logits: Tensor) -> Step:
        if self._limit == 0:
            return Step(self.index, None, Finish("length"))
        token = self._sampler.draw(logits, self._allowed(len(logits)))
        self.tokens.append(token)
        if self._grammar and token not in self._ends:
            self._grammar.consume(token)
        return Step(self.index, scored(token, logits, self._request.logprobs), self._finish())

    def _allowed(self, size: int) -> Tensor | None:
        allowed = self._grammar.allowed() if self._grammar else None
        if allowed is not None and not allowed.any():
            raise invalid("constraint", "allows no token to follow the text so far")
        if len(self.tokens) < self._request.stops.min_tokens:
            unending = torch.ones(size, dtype=torch.bool) if allowed is None else allowed.clone()
            unending[list(self._ends)] = False
            if unending.any():
                return unending
        return allowed

    def _finish(self) -> Finish | None:
        if self.tokens[-1] in self._ends:
            return Finish("stop", self.tokens[-1], matched_tokens=1)
        matched = self._strings.match(self.tokens)
        if matched and len(self.tokens) > self._request.stops.min_tokens:
            return matched
        return Finish("length") if len(self.tokens) >= self._limit else None


class _TextStops:
    """Finds stop strings in the reply's bytes, wherever the tokens' edges fall."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._stops = {stop.encode(): stop for stop in request.stops.strings}
        self._pieces = vocabulary.pieces if self._stops else []
        self._tail = b""

    def match(self, tokens: list[int]) -> Finish | None:
        if not self._stops:
            return None
        old, text = len(self._tail), self._tail + self._pieces[tokens[-1]]
        self._tail = text[-max(map(len, self._stops)) :]
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        ends = [(start + len(stop), stop) for start, stop in starts if start >= 0]
        return Finish("stop", self._stops[min(ends)[1]]) if ends else None


class _TokenStops:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._stops = {stop: vocabulary.encode(stop) for stop in request.stops.strings}

    def match(self, tokens: list[int]) -> Finish | None:
        found = (Finish("stop", stop, len(ids)) for stop, ids in self._stops.items() if tokens[-len(ids) :] == ids)
        return next(found, None)
