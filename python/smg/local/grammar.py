"""Constrained decoding, with llguidance."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from llguidance import LLMatcher, LLParserLimits, grammar_from
from torch import Tensor

from smg.errors import GatewayError, invalid
from smg.local import structural_tags
from smg.local.request import Constraint
from smg.local.vocabulary import Vocabulary


@dataclass(frozen=True)
class Grammar:
    """One choice's place in its constraint."""

    _kind: str
    _matcher: LLMatcher
    _ends: list[int]
    _spelled_ends: list[int]  # end tokens that the constraint itself names, as the last thing in a tag
    _banned: list[int]

    def fork(self) -> "Grammar":
        return replace(self, _matcher=self._matcher.deep_copy())

    def allowed(self) -> Tensor:
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[:-1] > 0
        self._check()
        closing = [token for token in self._spelled_ends if mask[token] and self._is_completed_by(token)]
        mask[self._banned] = False
        mask[self._ends] = self._matcher.is_accepting()
        mask[closing] = True
        return mask

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _is_completed_by(self, token: int) -> bool:
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._kind, self._matcher.get_error())


def compile_grammar(constraint: Constraint, vocabulary: Vocabulary, stop_ids: Iterable[int] = ()) -> Grammar:
    try:
        source = _source(constraint)
    except (ValueError, RecursionError) as error:
        raise _refusal(constraint.kind, str(error)) from error
    matcher = LLMatcher(vocabulary.for_grammars, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    ends = {*vocabulary.eos_ids, *vocabulary.special_ids.intersection(stop_ids)}
    spelled = {token for token in ends | vocabulary.special_ids if vocabulary.pieces[token].decode() in source}
    # Special tokens are left out of a reply's text, which would then break its pattern. Between tags they are at home.
    banned = () if constraint.kind == "structural_tag" else vocabulary.special_ids - spelled
    grammar = Grammar(constraint.kind, matcher, list(ends), list(ends & spelled), list(banned))
    grammar.allowed()  # some faults show only in the first mask
    return grammar


def _source(constraint: Constraint) -> str:
    match constraint.kind:
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(structural_tags.with_json_options(json.loads(constraint.text)))
        case "structural_tag":
            return LLMatcher.grammar_from_lark(structural_tags.to_lark(constraint.text))
        case "regex":
            return LLMatcher.grammar_from_lark(f"start: {structural_tags.lark_regex(constraint.text)}")
        case "ebnf":
            return grammar_from("ebnf", constraint.text)


def _refusal(kind: str, problem: str) -> GatewayError:
    return invalid(kind, f"cannot be enforced: {problem.strip()}")
