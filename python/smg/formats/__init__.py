"""How models write tool calls and reasoning: the table of formats, their detection, and each request's plan."""

from smg.formats.output_format import OutputFormat, Plan
from smg.formats.tools import NamedTool

__all__ = ["NamedTool", "OutputFormat", "Plan"]
