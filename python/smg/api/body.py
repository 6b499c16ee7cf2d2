"""Reads a JSON body into a typed struct, with errors that name the field."""

import json
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec

from smg._core import count_items, nests_deeper
from smg.errors import GatewayError, Kind, invalid

_T = TypeVar("_T")
MAX_DEPTH = 128  # templates and encoders recurse, some of them several frames to a level
MAX_ITEMS = 1 << 22  # two bytes of JSON can become a hundred in memory, in a call that no thread can interrupt
_PLACED = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_TOO_LONG = re.compile(r"Expected `(array|str)` of length <= (\d+)")
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_WITH_WHOLE_NUMBERS = msgspec.json.Decoder(float_hook=lambda text: int(n) if (n := float(text)).is_integer() else n)


class Body(Generic[_T]):
    """Unknown fields are accepted, except those in `unsupported`, each given with what to tell its sender."""

    def __init__(self, shape: type[_T], unsupported: Mapping[str, str] | None = None) -> None:
        self._unsupported = dict(unsupported or {})
        self._shape: Any = shape
        if self._unsupported:
            extras = [(name, Any, None) for name in self._unsupported]
            self._shape = msgspec.defstruct(shape.__name__, extras, bases=(shape,), kw_only=True)
            self._unsupported_values = attrgetter(*self._unsupported, *list(self._unsupported)[:1])  # always a tuple
        self._decoder = msgspec.json.Decoder(self._shape)

    def parse(self, body: bytes) -> _T:
        try:
            if not body.startswith(b'{"') and (encoding := json.detect_encoding(body)) != "utf-8":
                body = body.decode(encoding).encode()  # a byte-order mark, or PowerShell's UTF-16
            if nests_deeper(body, MAX_DEPTH):
                raise GatewayError(Kind.INVALID, f"The request body is nested deeper than the limit of {MAX_DEPTH}.")
            if len(body) > MAX_ITEMS and count_items(body) > MAX_ITEMS:
                raise GatewayError(Kind.INVALID, f"The request body has more values than the limit of {MAX_ITEMS}.")
            parsed: _T = self._decode(body)
        except msgspec.ValidationError as error:
            raise _explain(error) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            problem = f"is not valid JSON: {error}" if body else "is empty"
            raise GatewayError(Kind.INVALID, f"The request body {problem}.") from None
        return self._checked(parsed)

    def _decode(self, body: bytes) -> Any:
        """Senders whose language has one type of number write `100.0` for a count."""
        try:
            return self._decoder.decode(body)
        except msgspec.ValidationError as error:
            if "got `float`" not in str(error):
                raise
        # The lax decoder would take more than that, such as "nan" for a number, so the strict one checks first.
        self._decoder.decode(msgspec.json.encode(_WITH_WHOLE_NUMBERS.decode(body)))
        return msgspec.json.decode(body, type=self._shape, strict=False)

    def convert(self, fields: Mapping[str, Any], within: str = "") -> _T:
        """The same for fields that are Python objects already."""
        try:
            return self._checked(msgspec.convert(fields, self._shape, str_keys=True))
        except msgspec.ValidationError as error:
            raise _explain(error, within) from None

    def _checked(self, parsed: _T) -> _T:
        if self._unsupported and any(self._unsupported_values(parsed)):
            name = next(name for name in self._unsupported if getattr(parsed, name))
            raise invalid(name, f"is not supported. {self._unsupported[name]}".strip(), "unsupported_parameter")
        return parsed


def object_in(text: str) -> dict[str, Any] | None:
    """The JSON object that a string within a body spells, if it spells one within the limit on nesting."""
    data = text.encode()
    try:
        return None if nests_deeper(data, MAX_DEPTH) else _OBJECT.decode(data)
    except msgspec.DecodeError:
        return None


def _explain(error: msgspec.ValidationError, within: str = "") -> GatewayError:
    placed = _PLACED.fullmatch(str(error))
    problem, path = placed.groups("") if placed else (str(error), "")
    path = ".".join(filter(None, (within, path))).removesuffix("[...]")
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{path}.{missing[1]}".lstrip("."), "is required.")
    if path and (long := _TOO_LONG.fullmatch(problem)):
        return invalid(path, f"is over the limit of {long[2]} {'items' if long[1] == 'array' else 'characters'}.")
    problem = f"{problem[:1].lower()}{problem[1:300]}"
    if not path:
        return GatewayError(Kind.INVALID, f"The request body is invalid: {problem}.")
    return invalid(path, f"is invalid: {problem}.")
