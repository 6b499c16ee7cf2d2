import json
import random
import shutil

import pytest
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from transformers import AutoTokenizer

from smg.errors import SetupError
from smg.prompt.files import ModelFiles
from smg.prompt.tokenizer import load_tokenizer
from tests.support.tokenizer_zoo import HUB_MODELS, model_files, oracle, random_text

BOS_EOS = {"bos_token": "<s>", "eos_token": "</s>"}
LISTED = {"added_tokens_decoder": {"90000": {"content": "<new>", "special": True}, "90001": {"content": "<plain>"}}}


def assert_like_transformers(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    if (file := folder / "tokenizer.json").exists() and b'"Digits"' in file.read_bytes():
        # transformers' GPT-2 class drops this step of SmolLM's file, and the gateway keeps it.
        theirs.backend_tokenizer.pre_tokenizer = Tokenizer.from_file(str(file)).pre_tokenizer
    ours, named = load_tokenizer(ModelFiles(folder), 1 << 20)
    assert named == theirs.special_tokens_map
    rng = random.Random(5)
    # transformers reads Unigram's scores a last bit apart from tokenizers, so `-` `---` may tie the other way round.
    order = sorted if isinstance(theirs.backend_tokenizer.model, Unigram) else list
    for _ in range(150):
        text = random_text(rng, theirs.backend_tokenizer)
        assert order(ours.encode(text, True).tolist()) == order(theirs.encode(text)), repr(text)
    ids = ours.encode(" ".join(theirs.get_added_vocab()), True)
    assert ours.decode(ids, True).split() == theirs.backend_tokenizer.decode(ids.tolist()).split()
    assert ours.encode_pair("a b", "c")[0].tolist() == theirs.encode("a b", "c")


@pytest.mark.parametrize(
    "hub_id",
    [
        *(HUB_MODELS[name] for name in ("smollm2", "gpt2", "t5", "bert")),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_models(hub_id):
    assert_like_transformers(model_files(hub_id).folder)


@pytest.mark.parametrize(
    ("hub_id", "config"),
    [
        (HUB_MODELS["gpt2"], {}),
        (HUB_MODELS["gpt2"], {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": True}),
        (HUB_MODELS["gpt2"], {"tokenizer_class": "Qwen2Tokenizer", **LISTED}),
        ("FacebookAI/roberta-base", {}),
        ("google-bert/bert-base-cased", {"do_lower_case": False}),
    ],
)
def test_models_without_a_tokenizer_json(hub_id, config, tmp_path):
    shutil.copytree(
        model_files(hub_id).folder, tmp_path, ignore=shutil.ignore_patterns("tokenizer*", "*.safe*"), dirs_exist_ok=True
    )
    if "tokenizer_class" in config:
        (tmp_path / "config.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "others"),
    [
        ("llama3", LISTED, {}),
        ("llama3", {"add_bos_token": False, "add_eos_token": True, **BOS_EOS}, {}),
        ("llama3", {"pad_token": "<pad>", "image_token": "<img>", "additional_special_tokens": ["<x>", "<think>"]}, {}),
        ("llama3", {"extra_special_tokens": {"boi_token": "<boi>"}, "eos_token": "<think>"}, {}),
        ("llama3", {}, {"special_tokens_map.json": {"eos_token": {"content": "<end>", "normalized": False}}}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer"}, {}),
        ("llama2", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, {}),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, {}),
    ],
)
def test_what_the_configs_add_to_a_tokenizer_json(name, config, others, tmp_path):
    oracle(name).save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    for file, content in ({"tokenizer_config.json": config} | others).items():
        (tmp_path / file).write_text(json.dumps(content))
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json", "vocab.txt"])
def test_an_unreadable_format_says_what_to_do(file, tmp_path):
    (tmp_path / file).write_text("?")
    with pytest.raises(SetupError, match=r"pip install.*--tokenizer-path"):
        load_tokenizer(ModelFiles(tmp_path), 0)
