"""A conversation as every API hands it to the chat template."""

from typing import Any

import msgspec

Json = dict[str, Any]


def as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Chat(msgspec.Struct, kw_only=True):
    """Messages in OpenAI's form, already normalized.

    Each has a `role` and a `content`, which is never null: it is a string, or a list of parts
    `{"type": "text", "text": ...}` and `{"type": "image"}`. A tool call's `arguments` are an object.
    Other keys (`name`, `tool_call_id`, `reasoning_content`) are present only where they were sent.
    """

    messages: list[Json]
    images: list[str] = []  # the URL of each image part, in order
    tools: list[Json] | None = None
    template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def ask_to_reason(self, enabled: bool, effort: str | None = None) -> None:
        """Under each name that templates know the switch by."""
        self.template_kwargs |= {"enable_thinking": enabled, "thinking": enabled}
        if enabled and effort:
            self.template_kwargs["reasoning_effort"] = effort
