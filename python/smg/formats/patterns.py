"""From the way a format spells its markup to the regular expressions that read it, and back to its markers."""

import re

SPACE = r"[ \t\r\n]*"
END = r"\z"

_PLACEHOLDERS = {
    "{name}": r"""(?P<name>[^ \t\r\n"'`<>(){}\[\],=]+)""",
    '"{name}"': r'"(?P<name>[^"\\\n]+)"',
    "{id}": r"(?P<id>[A-Za-z0-9_-]+)",
    "{index}": r"[0-9]+",
    "{key}": r'(?P<key>[^<>"\n]+)',
    "{is_string}": r"(?:(?P<string>true)|false)",
    # Only where the arguments come before the name. It stops at markup, so that it cannot run into the next call.
    "{arguments}": r'(?P<arguments>\{(?:[^"<]|"(?:[^"\\]|\\.)*")*\})',
}
_PART = re.compile("|".join(map(re.escape, _PLACEHOLDERS)) + r"|[ \t\r\n]+|\[/?[A-Z_]+\]|<[^<>{}\s]+>|.")
_OPERATOR = re.compile(r"\\(\W)|\(\?P<\w+>|\(\?:|\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|\\\w|[()|?*+.^$]", re.DOTALL)


def spelled(spelling: str, ids: tuple[str, ...] = ()) -> str:
    """Reads the spelling with any whitespace, or none, between its markers and around JSON's punctuation."""
    patterns: list[str] = []
    previous = ""
    for part in _PART.findall(spelling.strip()):
        if part.isspace() or (previous and not previous.isspace() and _may_stand_apart(previous, part)):
            patterns.append(SPACE)
        if part == "{id}" and ids:
            patterns.append(f"(?P<id>{spelled(ids[0])})")
        elif not part.isspace():
            patterns.append(_PLACEHOLDERS.get(part) or re.escape(part))
        previous = part
    return "".join(patterns)


def _may_stand_apart(left: str, right: str) -> bool:
    is_marker = any(len(part) > 1 and part[0] in "<[" for part in (left, right))
    return is_marker or left in ("{", "[") or right in ("}", "]") or (left[-1] == '"' and right in ":,")


def is_marked(pattern: str) -> bool:
    """Whether it starts with a marker such as `<tool_call>` or `[TOOL_CALLS]`, which ordinary text does not hold."""
    return re.match(r"<|\\\[[A-Z]|[^\x00-\x7f]", pattern) is not None


def fixed_text(pattern: str) -> list[str]:
    """The runs of plain text in a pattern."""
    return [run for run in _OPERATOR.sub(lambda found: found[1] or "\0", pattern).split("\0") if len(run) > 2]
