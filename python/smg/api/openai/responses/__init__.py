"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

from smg.api.openai.responses.create import parse

__all__ = ["parse"]
