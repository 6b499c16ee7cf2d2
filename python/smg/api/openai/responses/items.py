"""A response's input items, in the form that chat templates read."""

from itertools import groupby
from typing import Annotated, Literal

from msgspec import Meta, Struct

from smg.api.openai.messages import Part, content_of, tool_call
from smg.api.openai.responses.tools import flat_name
from smg.api.options import MAX_MESSAGES
from smg.chat import Chat, Json, as_parts
from smg.errors import invalid

# Some clients send reasoning back only as `encrypted_content`. Ours is the text itself, behind this.
REASONING_PREFIX = "plain:"
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class _Item(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | Json | None = None

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" or self.type == "reasoning" or self.type in _CALLS


Input = str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)]


def conversation(instructions: str | None, given: Input) -> Chat:
    chat = Chat(messages=[{"role": "system", "content": instructions}] if instructions else [])
    items = [_Item(role="user", content=given)] if isinstance(given, str) else given
    for is_assistants, run in groupby(enumerate(items), lambda entry: entry[1].is_assistants):
        if not is_assistants:
            chat.messages += [_message(f"input[{index}]", item, chat.images) for index, item in run]
        elif turn := _assistant_turn([(f"input[{index}]", item) for index, item in run], chat.images):
            chat.messages.append(turn)
    if not chat.messages:
        raise invalid("input", "is empty.")
    return chat


def _message(field: str, item: _Item, images: list[str]) -> Json:
    if item.type in _RESULTS:
        if not item.call_id:
            raise invalid(f"{field}.call_id", "is required.")
        if item.output is None or isinstance(item.output, dict):
            raise invalid(f"{field}.output", "must be a string or a list of parts.")
        content = content_of(item.output, f"{field}.output", images)
        return {"role": "tool", "content": content, "tool_call_id": item.call_id}
    if item.type == "item_reference":
        raise invalid(field, "refers to a stored item, and nothing is stored. Send the item itself.")
    if item.type not in (None, "message"):
        served = "messages, reasoning, and calls to function and custom tools with their outputs"
        raise invalid(f"{field}.type", f"is {item.type[:50]!r}, and only {served} can be served.")
    if item.role is None:
        raise invalid(f"{field}.role", "is required.")
    return {"role": item.role, "content": content_of(item.content, f"{field}.content", images)}


def _assistant_turn(items: list[tuple[str, _Item]], images: list[str]) -> Json | None:
    """The items that one response gave were one message to the model."""
    parts: list[Json] = []
    thoughts, calls = [], []
    for field, item in items:
        if item.type == "reasoning":
            thoughts += _thoughts(item)
        elif item.type in _CALLS:
            if not item.name:
                raise invalid(f"{field}.name", "is required.")
            arguments = item.arguments if item.type == "function_call" else {"input": item.input or ""}
            calls.append(tool_call(item.call_id, flat_name(item.namespace, item.name), arguments))
        else:
            parts += as_parts(_message(field, item, images)["content"])
    if not (parts or calls or thoughts):
        return None
    turn: Json = {"role": "assistant", "content": parts or ""}
    if thoughts:
        turn["reasoning_content"] = "\n".join(thoughts)
    return turn | {"tool_calls": calls} if calls else turn


def _thoughts(item: _Item) -> list[str]:
    """The fullest form that can be read. Another server's encrypted reasoning cannot."""
    if item.content:
        return [item.content] if isinstance(item.content, str) else [part.text for part in item.content if part.text]
    if item.encrypted_content and item.encrypted_content.startswith(REASONING_PREFIX):
        return [item.encrypted_content.removeprefix(REASONING_PREFIX)]
    return [part.text for part in item.summary or () if part.text]
