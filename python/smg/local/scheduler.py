"""Continuous batching. Between two forward passes, finished choices leave the batch and new ones join.

Each tick reads about `_PROMPT_BUDGET` prompt tokens and then decodes one token for every running
choice, so a long prompt neither stalls the others nor outlives its abort.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from smg.errors import GatewayError, Kind, invalid
from smg.local.batch import Batch, Decoder, merge
from smg.local.choice import Choice
from smg.local.request import Request, Step, Token
from smg.local.runner import Runner
from smg.local.sampling import scored

_PROMPT_BUDGET = 256
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    request: Request
    unstarted: deque[Choice]
    deliver: Callable[[Step | GatewayError], None]  # called on the loop
    prompt_logprobs: list[Token] = field(default_factory=list)
    dropped: bool = False
    # The prompt is read once, and each choice starts from a copy.
    prompt_row: Batch | None = None
    prompt_logits: Tensor | None = None


@dataclass
class _Lane:
    """Choices that share a forward pass."""

    batch: Batch
    rows: list[tuple[Job, Choice]]

    def select(self, rows: list[int]) -> "_Lane":
        return _Lane(self.batch.select(rows), [self.rows[row] for row in rows])


class Scheduler(Runner):
    def __init__(self, decoder: Decoder, max_batch_size: int) -> None:
        super().__init__()
        self._decoder, self._max_batch_size = decoder, max_batch_size
        self._waiting: deque[Job] = deque()
        self._lanes: list[_Lane] = []
        self._finished: set[Choice] = set()
        self._outbox: list[tuple[Job, Step | GatewayError]] = []
        self.running = self.running_tokens = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._wake()

    async def _drain(self) -> None:
        while self._waiting or self._lanes:
            for phase in (self._admit, self._decode):
                await self._compute(self._guarded, phase)
                self._publish()

    def _publish(self) -> None:
        self._waiting = deque(job for job in self._waiting if not job.dropped)
        self.running = sum(len(lane.rows) for lane in self._lanes)
        self.running_tokens = sum(sum(lane.batch.lengths) for lane in self._lanes)
        for job, event in self._outbox:
            job.deliver(event)
        self._outbox.clear()

    def _guarded(self, phase: Callable[[], None]) -> None:
        try:
            phase()
            self._lanes = [kept for lane in self._lanes if (kept := self._without_ended(lane))]
        except Exception as error:  # out of memory while moving rows, which no one request caused
            for job in {job for lane in self._lanes for job, _ in lane.rows}:
                self._fail(job, error)
            self._lanes = []
        self._finished.clear()

    def _without_ended(self, lane: _Lane) -> _Lane | None:
        rows = [row for row, (job, choice) in enumerate(lane.rows) if not (job.dropped or choice in self._finished)]
        if len(rows) == len(lane.rows):
            return lane
        return lane.select(rows) if rows else None

    def _admit(self) -> None:
        budget = _PROMPT_BUDGET
        while self._waiting and budget > 0 and sum(len(lane.rows) for lane in self._lanes) < self._max_batch_size:
            job = self._waiting[0]
            try:
                if job.prompt_logits is None and not job.dropped:
                    budget -= self._read_prompt(job)
                if job.prompt_logits is not None and not job.dropped:
                    self._start_choice(job)
            except Exception as error:
                self._fail(job, error)
            if job.dropped or not job.unstarted:
                job.prompt_row = job.prompt_logits = None
                self._waiting.popleft()

    def _read_prompt(self, job: Job) -> int:
        request = job.request
        row = job.prompt_row = job.prompt_row or self._decoder.start()
        start = row.lengths[0]
        # Image features meet their tokens within one pass, and what keeps rows apart also keeps a prompt whole.
        in_pieces = self._decoder.shares_batches and not request.tensors
        end = min(start + _PROMPT_BUDGET, len(request.prompt)) if in_pieces else len(request.prompt)
        scoring = request.prompt_logprobs is not None
        try:
            logits = self._decoder.read(row, request.prompt[start:end], request.tensors, scoring)
        except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
            if not request.tensors or isinstance(error, torch.OutOfMemoryError):
                raise
            raise invalid("mm_inputs", f"do not fit the model or the prompt: {error}") from error
        if scoring:
            job.prompt_logprobs += [] if start else [Token(request.prompt[0])]
            following = zip(request.prompt[start + 1 : end + 1], logits, strict=False)
            job.prompt_logprobs += [scored(token, before, request.prompt_logprobs) for token, before in following]
        if end == len(request.prompt):
            job.prompt_logits = logits[-1].clone()
        return end - start

    def _start_choice(self, job: Job) -> None:
        assert job.prompt_row and job.prompt_logits is not None
        choice = job.unstarted.popleft()
        self._advance(job, choice, job.prompt_logits)
        if choice not in self._finished:
            self._lanes.append(_Lane(job.prompt_row.copy() if job.unstarted else job.prompt_row, [(job, choice)]))

    def _decode(self) -> None:
        if self._decoder.shares_batches and len(self._lanes) > 1:
            rows = [row for lane in self._lanes for row in lane.rows]
            self._lanes = [_Lane(merge([lane.batch for lane in self._lanes]), rows)]
        self._lanes = [stepped for lane in self._lanes for stepped in self._step(lane)]

    def _step(self, lane: _Lane) -> list[_Lane]:
        """Advances a lane. If the pass fails, each row tries alone, so that only the one at fault fails."""
        try:
            logits = self._decoder.step(lane.batch, [choice.tokens[-1] for _, choice in lane.rows])
        except Exception as error:
            if len(lane.rows) == 1:
                self._fail(lane.rows[0][0], error)
                return []
            return [alone for row in range(len(lane.rows)) for alone in self._step(lane.select([row]))]
        for (job, choice), row_logits in zip(lane.rows, logits, strict=True):
            self._advance(job, choice, row_logits)
        return [lane]

    def _advance(self, job: Job, choice: Choice, logits: Tensor) -> None:
        try:
            step = choice.advance(logits)
        except Exception as error:
            self._fail(job, error)
            return
        self._outbox.append((job, step))
        if step.finish:
            self._finished.add(choice)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, GatewayError):
            _log.error("A request failed", exc_info=error)
            error = GatewayError(Kind.INTERNAL, f"The model failed: {error}")
        job.dropped = True
        self._outbox.append((job, error))
