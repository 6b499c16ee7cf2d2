"""A gateway between LLM clients and GPU inference engines.

The public interface is the two commands, `python -m smg.serve` and `python -m smg.local`, with
their flags and routes. Every module of this package is private and may change in any release.
"""

__all__: list[str] = []
