"""Writes fixtures.json for the fuzz targets: a tokenizer of each kind, and each output format with its markup."""

import re
from itertools import cycle
from pathlib import Path

import msgspec

from smg.formats.description import BUILT_IN, each
from smg.formats.states import describe_states
from tests.support.tokenizer_zoo import oracle

_TOKENIZERS = ("llama2", "mistral", "gemma", "qwen", "word_ends", "odd_decoder")
_FILLERS = [*"{}[]()\"':,=\\\n ", "find", "q", "n", "1.5", "true", "None", '{"q": "é"}', '<|"|>', "\\ud83d", "\\u00e9"]


def _format(tools, reasoning):
    spellings = [tools.call, tools.parameter, tools.before, tools.separator, tools.after, tools.id]
    texts = [text for spelling in [*spellings, reasoning.open, reasoning.close] for text in each(spelling)]
    markup = [part for text in texts for part in re.split(r"\{(?:name|arguments|key|value|id)\}", text) if part]
    heads = [call.partition("{arguments}")[0].replace("{name}", "find") for call in each(tools.call)]
    states = describe_states([tools, *filter(None, [BUILT_IN.tools.get(tools.also)])], reasoning)
    return {"machine": {"states": states, "markers": []}, "words": markup + heads + _FILLERS}


if __name__ == "__main__":
    fixtures = {
        "tokenizers": [oracle(name).to_str() for name in _TOKENIZERS],
        "formats": list(map(_format, BUILT_IN.tools.values(), cycle(BUILT_IN.reasoning.values()))),
    }
    Path(__file__).with_name("fixtures.json").write_bytes(msgspec.json.encode(fixtures))
