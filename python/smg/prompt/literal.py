"""Follows special tokens that a client typed through a chat template, so that they can be tokenized as text."""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from smg.chat import Chat

# Digits pass unchanged through a template's escaping, trimming and changes of case.
_STAND_IN = str(10**29 + secrets.randbelow(10**29))
_INDEX_DIGITS = 4
_STAND_INS = re.compile(rf"{_STAND_IN}(\d{{{_INDEX_DIGITS}}})")


def render_in_pieces(render: Callable[[Chat], str], chat: Chat, tokens: tuple[str, ...]) -> list[str]:
    """The prompt, cut so that the pieces at odd indexes are where the client typed one of the tokens."""
    if not tokens:
        return [render(chat)]
    pattern = _pattern(tokens)
    typed: dict[str, int] = {}

    def stand_in(match: re.Match[str]) -> str:
        return f"{_STAND_IN}{typed.setdefault(match[0], len(typed)):0{_INDEX_DIGITS}}"

    def masked(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(stand_in, value)
        if isinstance(value, dict):
            return {masked(key): masked(item) for key, item in value.items()}
        return [masked(item) for item in value] if isinstance(value, list) else value

    messages, tools, kwargs = masked([chat.messages, chat.tools, chat.template_kwargs])
    if not typed:
        return [render(chat)]
    prompt = render(msgspec.structs.replace(chat, messages=messages, tools=tools, template_kwargs=kwargs))
    pieces, texts = _STAND_INS.split(prompt), list(typed)
    pieces[1::2] = [texts[int(index)] for index in pieces[1::2]]
    return pieces


@functools.lru_cache(maxsize=64)
def _pattern(tokens: tuple[str, ...]) -> re.Pattern[str]:
    """A whole token, or the start of one at the end of a text, which the client's next text could complete."""
    whole = [re.escape(token) for token in sorted(tokens, key=len, reverse=True)]
    starts = {re.escape(token[:end]) + r"(?=\s*\Z)" for token in tokens for end in range(1, len(token))}
    return re.compile("|".join(whole + sorted(starts)))
