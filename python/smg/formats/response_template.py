"""Reads a checkpoint's transformers `response_template` as descriptions.

Its regular expressions are turned back into the text that they stand for, because a constraint needs that text.
One that stands for no single text is a ValueError.
"""

import re
from typing import Any

from smg.formats.description import GEMMA_QUOTE, ReasoningFormat, ToolFormat, each

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ENVELOPE = '{"name": "{name}", "arguments": {arguments}}'
_PART = re.compile(
    r"\(\?P<(?P<group>name|key|value)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\)"
    r"|(?P<space>(?:\\[sn]|[ \n])[*+?]?)|\\(?P<escaped>\W)|(?P<plain>[^\\()\[\]|?*+.^$])|(?P<other>.)",
    re.DOTALL,
)


def read_reasoning(template: Any, known: dict[str, ReasoningFormat]) -> tuple[str, ReasoningFormat] | None:
    """The table's entry with the same markers, or else a new one."""
    fields = _fields(template)
    field = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
    if field is None:
        return None
    own = ReasoningFormat(open=_marker(field, "open").strip(), close=_marker(field, "close").strip())
    same = [(name, entry) for name, entry in known.items() if own.open in each(entry.open) and own.close == entry.close]
    return same[0] if same else ("its own", own)


def read_tools(template: Any, known: dict[str, ToolFormat]) -> tuple[str, ToolFormat] | None:
    """The table's entry that starts a call in the same way, as it knows more variations, or else a new one."""
    field = _fields(template).get("tool_calls")
    if field is None:
        return None
    own = _describe_calls(field)
    same = [(name, entry) for name, entry in known.items() if _outlines(own) <= _outlines(entry)]
    return same[0] if same else ("its own", own)


def _fields(template: Any) -> dict[str, dict[str, Any]]:
    fields = template.get("fields") if isinstance(template, dict) else None
    if not (isinstance(fields, dict) and all(isinstance(field, dict) for field in fields.values())):
        raise ValueError("it has no table of `fields`")
    return fields


def _describe_calls(field: dict[str, Any]) -> ToolFormat:
    head, tail = _marker(field, "open").lstrip(), _marker(field, "close").rstrip()
    content, options = field.get("content"), field.get("content_args")
    options = options if isinstance(options, dict) else {}
    call = head + "{arguments}" + tail
    if content == "xml-inline":
        return ToolFormat(call=call, arguments="parameters", parameter=_text_of(options.get("tag_pattern")))
    if content != "json":
        raise ValueError(f"its calls hold `{content}`")
    if options.get("string_delims") == [[GEMMA_QUOTE, GEMMA_QUOTE]]:
        return ToolFormat(call=call, arguments="gemma")
    if options:
        raise ValueError(f"its calls are JSON with {', '.join(options)}")
    if "{name}" in head:
        return ToolFormat(call=call)
    if field.get("transform") not in (None, {"type": "function", "function": "{content}"}):
        raise ValueError("its calls are JSON of a shape of their own")
    if field.get("repeats"):
        return ToolFormat(call=head + _ENVELOPE + tail)
    raise ValueError("its calls do not repeat")


def _marker(field: dict[str, Any], which: str) -> str:
    literal = field.get(which)
    if isinstance(literal, list) and len(literal) == 1:
        literal = literal[0]
    return literal if isinstance(literal, str) else _text_of(field.get(f"{which}_pattern"))


def _text_of(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ValueError("one of its fields has no single marker")

    def spell(part: re.Match[str]) -> str:
        if part["other"]:
            raise ValueError(f"`{pattern}` stands for no single text")
        if part["space"]:
            return " " if part["space"].startswith((" ", r"\s+")) else "\n"
        return f"{{{part['group']}}}" if part["group"] else part["escaped"] or part["plain"]

    return _PART.sub(spell, pattern)


def _outlines(entry: ToolFormat) -> set[tuple[str, ...]]:
    """How a format starts its calls and writes its parameters, whitespace aside."""
    heads = (call.partition("{arguments}")[0] for call in each(entry.call))
    return {(entry.arguments, "".join(head.split()), "".join(entry.parameter.split())) for head in heads}
