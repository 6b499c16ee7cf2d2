"""Anthropic's messages, blocks and tools, in the form that chat templates read."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from smg.api.openai.messages import tool_call
from smg.api.options import MAX_MESSAGES, MAX_TOOLS
from smg.chat import Chat, Json, as_parts
from smg.errors import invalid

# Claude Code starts its system prompt with a line that changes on every request, which would defeat the cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_FAILED = "The tool call failed:"


class _Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: _Source | str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    content: "str | list[Block] | None" = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None


_Placed = tuple[str, Block]  # with the name of its field
_NO_SOURCE = _Source("none")
Messages = Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]


def conversation(system: str | list[Block] | None, messages: Messages, tools: Tools | None) -> Chat:
    chat = Chat(messages=[], tools=[_tool(f"tools[{i}]", tool) for i, tool in enumerate(tools or ())] or None)
    _add_system(chat, _blocks("system", system))
    for role, run in groupby(enumerate(messages), lambda entry: entry[1].role):  # neighbours of one role are one turn
        turn = [(f"messages[{index}].content", message.content) for index, message in run]
        _ADDERS[role](chat, [block for field, content in turn for block in _blocks(field, content)])
    if not chat.messages:
        raise invalid("messages", "is empty.")
    last = chat.messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:  # a prefill, which the reply continues
            chat.continue_final_message, chat.add_generation_prompt = True, False
        elif len(chat.messages) > 1:
            chat.messages.pop()
    return chat


def _blocks(field: str, content: str | list[Block] | None) -> list[_Placed]:
    if isinstance(content, str):
        return [(field, Block("text", text=content))]
    return [(f"{field}[{place}]", block) for place, block in enumerate(content or ())]


def _add_system(chat: Chat, blocks: list[_Placed]) -> None:
    for _, block in blocks:
        if block.text and block.text.startswith(_BILLING_LINE):
            block.text = block.text.partition("\n")[2].lstrip("\n")
    if content := _content(chat, blocks):
        chat.messages.append({"role": "system", "content": content})


def _add_user(chat: Chat, blocks: list[_Placed]) -> None:
    """Each tool result is a message of its own, in its place among the rest."""
    for are_results, run in groupby(blocks, lambda placed: placed[1].type == "tool_result"):
        if are_results:
            chat.messages += [_tool_result(chat, field, block) for field, block in run]
        else:
            chat.messages.append({"role": "user", "content": _content(chat, list(run))})
    if not blocks:
        chat.messages.append({"role": "user", "content": ""})


def _tool_result(chat: Chat, field: str, block: Block) -> Json:
    if block.tool_use_id is None:
        raise invalid(f"{field}.tool_use_id", "is required.")
    blocks = _blocks(f"{field}.content", block.content)
    if block.is_error:  # templates have no place for the flag
        blocks.insert(0, (field, Block("text", text=_FAILED)))
    return {"role": "tool", "content": _content(chat, blocks), "tool_call_id": block.tool_use_id}


def _add_assistant(chat: Chat, blocks: list[_Placed]) -> None:
    said, thoughts, calls = [], [], []
    for field, block in blocks:
        if block.type == "tool_use":
            if not block.name:
                raise invalid(f"{field}.name", "is required.")
            calls.append(tool_call(block.id, block.name, block.input))
        elif block.type not in ("thinking", "redacted_thinking"):
            said.append((field, block))
        elif block.thinking:
            thoughts.append(block.thinking)
    message = {"role": "assistant", "content": _content(chat, said)}
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    chat.messages.append(message | {"tool_calls": calls} if calls else message)


_ADDERS = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}


def _content(chat: Chat, blocks: list[_Placed]) -> Any:
    """Text alone is a string, so that a client may send it either way from one turn to the next."""
    parts = [part for part in _parts(chat, blocks, False) if part.get("text") != ""]
    return "\n".join([part["text"] for part in parts]) if all("text" in part for part in parts) else parts


def _parts(chat: Chat, blocks: list[_Placed], is_nested: bool) -> Iterator[Json]:
    for field, block in blocks:
        source = block.source if isinstance(block.source, _Source) else _NO_SOURCE
        match block.type, source.type:
            case "text", _ if block.text is not None:
                yield from as_parts(block.text)
            case "tool_reference", _ if block.tool_name:
                yield from as_parts(f"Tool available: {block.tool_name}")
            case "image", "base64" if source.data:
                chat.images.append(f"data:{source.media_type or ''};base64,{source.data}")
                yield {"type": "image"}
            case "image", "url" if source.url:
                chat.images.append(source.url)
                yield {"type": "image"}
            case ("document", "text" | "content") | ("search_result", _) if not is_nested:
                labels = block.title, block.context, block.source
                yield from as_parts("\n".join(label for label in labels if isinstance(label, str)))
                yield from _parts(
                    chat, _blocks(f"{field}.content", source.data or source.content or block.content), True
                )
            case "document", "base64" | "url" | "file":
                raise invalid(field, "is a PDF or a stored file, which cannot be served. Send its text or its images.")
            case _:
                raise invalid(field, f"is a block of type {block.type[:50]!r} that is incomplete or cannot be served.")


def _tool(field: str, tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise invalid(f"{field}.type", "names one of Anthropic's own tools. Declare it with an `input_schema`.")
    if tool.input_schema is None:
        raise invalid(f"{field}.input_schema", "is required.")
    examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in tool.input_examples or ()]
    description = "\n".join(filter(None, (tool.description, *examples)))
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}
