"""Rewrites the tables in docs/configuration.md from the declarations in smg.config. `make format` runs this."""

import inspect
import re
from dataclasses import Field, fields
from pathlib import Path

from smg.cli import flag_of
from smg.config import Config

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
_MARKER = "<!-- `make format` writes the rest of this page from python/smg/config.py. -->\n"
_HEADING_OR_NAME = re.compile(r"(?:(?<=\n\n)|(?<=:\n))    # (.+)|^    (\w+):", re.MULTILINE)


def current_page() -> str:
    settings, lines = {setting.name: setting for setting in fields(Config)}, []
    for heading, name in _HEADING_OR_NAME.findall(inspect.getsource(Config)):
        lines += (
            [_row(settings[name])]
            if name
            else ["", f"## {heading}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        )
    return PAGE.read_text().partition(_MARKER)[0] + _MARKER + "\n".join(lines) + "\n"


def _row(setting: Field) -> str:
    options, default = setting.metadata["options"], setting.default
    flags = ", ".join(f"`{flag}`" for flag in (flag_of(setting), *setting.metadata["aliases"]))
    shown = "off" if default is False else "" if default in (None, ()) else f"`{default}`".replace(".0`", "`")
    meaning = re.sub(r"--[a-z][a-z-]+", r"`\g<0>`", options["help"]).replace("|", r"\|")
    if choices := options.get("choices"):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| {flags}{' …' if options.get('nargs') else ''} | {shown} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(current_page())
