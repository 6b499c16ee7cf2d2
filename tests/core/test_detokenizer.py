import random

import pytest

from smg._core import Detokenizer, TokenIds
from tests.reference import detokenizer as reference
from tests.support.tokenizer_zoo import NAMES, native, oracle, random_text

TABLES = ["smollm2", "llama3", "mistral", "gemma", "t5", "bert"]


def deltas(detokenizer, ids):
    return [*map(detokenizer.push, ids), detokenizer.finish()]


def ids_of(name, *tokens):
    return [oracle(name).token_to_id(token) for token in tokens]


def read(name, *tokens, context=()):
    return deltas(Detokenizer(native(name), True, TokenIds(context)), ids_of(name, *tokens))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("skip", [True, False])
def test_text_equals_that_of_tokenizers(name, skip):
    rng, theirs = random.Random(3), oracle(name)
    for _ in range(150):
        # tokenizers spells a normalized token in its normalized form. SmolLM2 breaks the last character.
        ids = theirs.encode(random_text(rng, theirs).replace("<norm>", "").replace("\U00040000", "")).ids
        expected = theirs.decode(ids, skip_special_tokens=skip)
        assert native(name).decode(TokenIds(ids), skip) == expected
        assert "".join(deltas(Detokenizer(native(name), skip), ids)) == expected


@pytest.mark.parametrize("name", TABLES)
def test_any_ids_give_the_deltas_of_the_reference(name):
    rng, size = random.Random(4), native(name).vocab_size

    def some_ids(most):  # byte tokens and special ones have low ids
        return [rng.randrange(rng.choice([300, 300, size + 20])) for _ in range(rng.randrange(most))]

    for _ in range(500):
        context, ids, skip = some_ids(8), some_ids(20), rng.random() < 0.5
        expected = deltas(reference.Detokenizer(oracle(name), skip, context), ids)
        assert deltas(Detokenizer(native(name), skip, TokenIds(context)), ids) == expected, (context, ids)


@pytest.mark.parametrize("name", NAMES)
def test_prompt_and_output_join_to_the_whole_text(name):
    ids = oracle(name).encode("Good morning all, unbelievably so.").ids
    for cut in range(len(ids)):
        prompt = TokenIds(ids[:cut])
        output = "".join(deltas(Detokenizer(native(name), True, prompt), ids[cut:]))
        assert native(name).decode(prompt, True) + output == oracle(name).decode(ids)


@pytest.mark.parametrize("name", ["gemma", "odd_decoder"])
def test_a_character_is_held_until_it_is_whole(name):
    assert read(name, "<0xF0>", "<0x9F>", "<0x99>", "<0x82>") == ["", "", "", "🙂", ""]


def test_a_character_cut_short_is_one_replacement():
    assert read("gemma", "<0xF0>", "<0x9F>") == ["", "", "\ufffd"]


@pytest.mark.parametrize("name", ["gemma", "odd_decoder"])
def test_a_stray_byte_takes_back_no_text(name):
    assert "".join(read(name, "<0xC3>", "<0xA9>", "<0xFF>", "x")) == "é\ufffdx"


def test_endless_stray_bytes_are_not_held_for_ever():
    assert any(read("odd_decoder", *["<0xFF>"] * 100)[:50])


def test_a_completion_keeps_its_first_space_and_an_answer_drops_it():
    prompt = oracle("llama2").encode("Good").ids
    assert "".join(read("llama2", "▁morning", "▁all", context=prompt)) == " morning all"
    assert "".join(read("llama2", "▁morning", "▁all")) == "morning all"


def test_only_the_special_tokens_in_markers_are_kept():
    ids = ids_of("llama3", "<s>", "<left>", "a", "</s>")
    assert "".join(deltas(Detokenizer(native("llama3"), True, markers=["x<left>y"]), ids)) == "<left>a"


@pytest.mark.parametrize("name", ["smollm2", "bert", "word_ends"])
def test_ids_past_the_vocabulary_give_no_text(name):
    unknown = [native(name).vocab_size, native(name).vocab_size + 1, 2**32 - 1]
    assert deltas(Detokenizer(native(name), False), unknown) == [""] * 4
    assert [native(name).token_bytes(index) for index in unknown] == [b""] * 3


@pytest.mark.parametrize(
    ("name", "token", "text"),
    [("gpt2", "Ġthe", b" the"), ("llama2", "<0xC3>", b"\xc3"), ("bert", "##s", b"s"), ("word_ends", "the ", b"the ")],
)
def test_token_bytes_read_as_in_mid_text(name, token, text):
    assert native(name).token_bytes(*ids_of(name, token)) == text
