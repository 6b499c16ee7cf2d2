import copy
import json
import random

import pytest

from smg.errors import GatewayError
from smg.formats import constraints
from smg.formats.description import BUILT_IN, usual
from smg.local.grammar import compile_grammar
from smg.local.request import JSON_OBJECT, Constraint
from smg.local.vocabulary import Vocabulary

EOS = 2
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome", "Oslo"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
ROME = '{"city": "Rome"}'


@pytest.fixture(scope="module")
def vocabulary(smol):
    """`<tool_call>` and `</tool_call>` are single tokens here, as in Qwen, and `<think>` is not."""
    tokenizer = copy.deepcopy(smol.tokenizer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return Vocabulary(tokenizer, len(tokenizer) + 6, [EOS])  # models pad their vocabularies


def accepts(vocabulary, constraint, text):
    """Whether the text, as the tokenizer splits it, is a whole reply."""
    grammar = compile_grammar(constraint, vocabulary)
    rest = text.encode()
    while rest:
        allowed = grammar.allowed()
        token = vocabulary.encode(rest.decode(errors="ignore"))[0]
        if not allowed[token]:  # forced text is split its own way
            fits = [each for each in allowed.nonzero()[:, 0].tolist() if rest.startswith(vocabulary.pieces[each])]
            if not fits:
                return False
            token = max(fits, key=lambda each: len(vocabulary.pieces[each]))
        if token == EOS:
            return rest == vocabulary.pieces[EOS]
        grammar.consume(token)
        rest = rest[len(vocabulary.pieces[token]) :]
    return bool(grammar.allowed()[EOS])


def structural(form):
    return Constraint("structural_tag", json.dumps({"type": "structural_tag", "format": form}))


def node(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return node("const_string", value=value)


def tag(begin, content, end):
    return node("tag", begin=begin, content=content, end=end)


def sequence(*elements):
    return node("sequence", elements=elements)


ARGUMENTS, TEXT = node("json_schema", json_schema=CITY), node("any_text")
TAGS = [tag(f"<tool_call>\n{name} ", ARGUMENTS, "\n</tool_call>") for name in ("get", "get_more")]
CALL, OTHER = f"<tool_call>\nget {ROME}\n</tool_call>", f"<tool_call>\nget_more {ROME}\n</tool_call>"
THOUGHT = tag("<think>", TEXT, "</think>")
LEGACY = {
    "type": "structural_tag",
    "structures": [{"begin": "<f=a>", "schema": CITY, "end": "</f>"}],
    "triggers": ["<f="],
}


def triggered(**flags):
    return node("triggered_tags", triggers=["<tool_call>"], tags=TAGS, **flags)


def separated(**flags):
    return node("tags_with_separator", separator="\n", tags=TAGS, **flags)


CASES = {
    "schema": (
        Constraint("json_schema", json.dumps(CITY)),
        [ROME, '{\n  "city":"Oslo"\n}'],
        ["{}", ROME[:-1], ROME + "x"],
    ),
    "endless whitespace": (JSON_OBJECT, ["{" + " " * 20 + "}"], ["{" + " " * 200 + "}"]),
    "object": (JSON_OBJECT, ["{}", '{"a": [1, "<tool_call>"]}'], ["[]", "1"]),
    "regex": (Constraint("regex", r"\d+/[a-c]{2}"), ["12/ab"], ["12/a", "/ab", "١/ab"]),
    "ebnf": (Constraint("ebnf", 'root ::= "(" root ")" | n\nn ::= [0-9]+'), ["((12))"], ["((12)"]),
    "legacy": (
        Constraint("structural_tag", json.dumps(LEGACY)),
        ["", "a < b", f"Look: <f=a>{ROME}</f> and <f=a>{ROME}</f>."],
        ["<f=b>", "x<f=a>{}</f>", f"<f=a>{ROME}"],
    ),
    "triggered": (structural(triggered()), ["hi", f"hi {CALL}\n{OTHER} bye"], ["<tool_call>x", "a <tool_call>"]),
    "at least one": (structural(triggered(at_least_one=True)), [CALL, f"{CALL} and {OTHER}"], ["", "hi", f"hi {CALL}"]),
    "only one": (structural(triggered(stop_after_first=True)), ["hi", f"hi {CALL}"], [CALL + CALL, CALL + "."]),
    "excludes": (structural(triggered(excludes=["no"])), [f"n o {CALL}"], ["I know", f"no {CALL}"]),
    "separated": (structural(separated()), ["", CALL, f"{CALL}\n{OTHER}"], [CALL + OTHER, CALL + "\n", "hi"]),
    "exactly one": (structural(separated(at_least_one=True, stop_after_first=True)), [OTHER], ["", f"{CALL}\n{CALL}"]),
    "separated in a tag": (
        structural(tag("<all>", separated(), "\n</all>")),
        [f"<all>{CALL}\n{CALL}\n</all>"],
        ["<all>"],
    ),
    "thought first": (
        structural(sequence(THOUGHT, node("regex", pattern=r"\s*"), separated(at_least_one=True))),
        [f"<think>a </b>\n</think>\n\n{CALL}", f"<think></think>{CALL}"],
        ["<think>a</think>", f"<think>a</think>b</think>{CALL}"],
    ),
    "open thought": (structural(sequence(tag("", TEXT, "</think>"), ARGUMENTS)), [f"hm</think>{ROME}"], [ROME]),
    "optional": (structural(sequence(node("optional", content=THOUGHT), const("a"))), ["a", "<think>b</think>a"], [""]),
    "text up to a tag": (structural(sequence(TEXT, node("or", elements=TAGS))), [f"Well, {OTHER}", CALL], ["Well"]),
    "text up to JSON": (structural(sequence(node("any_text", excludes=["{"]), ARGUMENTS)), [f"So {ROME}"], ["So"]),
    "triggers in a tag": (structural(tag("<a>", triggered(), "</a>")), [f"<a>x{CALL}y</a>"], ["<a>x", "<a></a>x"]),
    "several ends": (structural(tag("<", node("regex", pattern="[a-z/]+"), [">", "z!"])), ["<a/b>", "<abz!"], ["<1>"]),
    "grammar": (structural(tag("[", node("grammar", grammar='root ::= "a" root | "b"'), "]")), ["[aab]"], ["[aa]"]),
    "awkward literal": (structural(const('"\\/\té\x7f')), ['"\\/\té\x7f'], ['"']),
    "special marker": (
        structural(tag("<|im_start|>", TEXT, "<|im_end|>")),
        ["<|im_start|>a<|im_end|>"],
        ["a<|im_end|>"],
    ),
}


@pytest.mark.parametrize(("constraint", "good", "bad"), CASES.values(), ids=CASES)
def test_a_constraint_accepts_its_language(vocabulary, constraint, good, bad):
    assert [text for text in good + bad if accepts(vocabulary, constraint, text)] == good


def test_a_forced_marker_is_its_single_token(vocabulary):
    grammar = compile_grammar(structural(triggered(at_least_one=True)), vocabulary)
    assert grammar.allowed().nonzero()[:, 0].tolist() == vocabulary.encode("<tool_call>")


def test_special_and_padding_tokens_cannot_stand_in_for_text(vocabulary):
    allowed = compile_grammar(Constraint("regex", ".{5,40}"), vocabulary).allowed()
    assert allowed[vocabulary.encode("word")].all()
    assert not allowed[[*vocabulary.special_ids, vocabulary.size - 1]].any()


def test_any_walk_through_forced_calls_parses(vocabulary):
    rng = random.Random(0)
    compiled = compile_grammar(structural(separated(at_least_one=True)), vocabulary)
    for _ in range(10):
        grammar, text = compiled.fork(), b""
        while (token := rng.choice(grammar.allowed().nonzero()[:, 0].tolist())) != EOS:
            grammar.consume(token)
            text += vocabulary.pieces[token]
        for call in text.decode().removesuffix("</tool_call>").split("</tool_call>\n"):
            name, arguments = call.removeprefix("<tool_call>\n").split(" ", 1)
            assert name in ("get", "get_more") and json.loads(arguments)["city"] in ("Rome", "Oslo")


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("json_schema", "[]"),
        Constraint("json_schema", "[" * 100_000),
        Constraint("json_schema", '{"type": "nothing"}'),
        Constraint("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}'),
        Constraint("json_schema", '{"$ref": "#/absent"}'),
        Constraint("regex", "(?=a)b"),
        Constraint("ebnf", ""),
        Constraint("structural_tag", "nonsense"),
        structural(node("unknown")),
        structural(node("or", elements=[])),
        structural(node("regex", pattern="(")),
        structural(node("grammar", grammar="root ::= (")),
        structural(node("json_schema", json_schema=False)),
        structural(node("json_schema", json_schema={}, style="qwen_xml")),
        structural(node("triggered_tags", triggers=["<x>"], tags=TAGS)),
    ],
    ids=lambda constraint: constraint.text[-40:],
)
def test_a_bad_constraint_is_invalid(vocabulary, constraint):
    with pytest.raises(GatewayError, match=constraint.kind) as caught:
        compile_grammar(constraint, vocabulary)
    assert caught.value.status == 400


VALUES = {"days": "12", "city": "a < b", "unit": "cm", "tags": '["x"]'}
TOOL = {
    "properties": {
        "days": {"type": "integer"},
        "city": {"type": "string"},
        "unit": {"type": "string", "enum": ["c", "cm"]},
        "tags": {"type": "array"},
    },
    "required": ["days"],
}


def written(entry, names):
    """Calls as a format's description spells them."""
    arguments = '{"days": 12, "city": "a < b"}'
    if entry.arguments == "parameters":
        arguments = "".join(
            entry.parameter.format(key=key, value=value, is_string=str(key in ("city", "unit")).lower())
            for key, value in VALUES.items()
        )
    call = usual(entry.call).replace("{id}", usual(entry.id) or "{index}").replace("{index}", "0")
    calls = [call.replace("{name}", name).replace("{arguments}", arguments) for name in names]
    return usual(entry.before) + usual(entry.separator).join(calls) + usual(entry.after)


@pytest.mark.parametrize(
    "name", [name for name, entry in BUILT_IN.tools.items() if entry.arguments in ("json", "parameters")]
)
def test_the_gateways_forced_calls_can_be_written(vocabulary, name):
    entry = BUILT_IN.tools[name]
    calls = constraints.native_calls(entry, {"get": TOOL, "get_more": TOOL}, many=True)
    text = written(entry, ["get", "get_more"] if entry.parallel else ["get"])
    thinking = constraints.with_reasoning(calls, BUILT_IN.reasoning["qwen3"], is_open=False)
    for form, good in (calls, text), (thinking, text), (thinking, f"<think>\nHm.\n</think>\n\n{text}"):
        constraint = Constraint(*constraints.encode(form))
        assert accepts(vocabulary, constraint, good), good
        assert not accepts(vocabulary, constraint, good.replace("12", "twelve"))


@pytest.mark.parametrize(("thought", "is_open"), [("", False), ("<think></think>", False), ("Hm.\n</think>\n\n", True)])
def test_the_gateways_json_calls_can_follow_reasoning(vocabulary, thought, is_open):
    calls = constraints.json_calls({"get": TOOL}, many=True)
    form = constraints.with_reasoning(calls, BUILT_IN.reasoning["qwen3"], is_open)
    assert accepts(vocabulary, structural(form), thought + '[{"name": "get", "arguments": {"days": 1}}]')
