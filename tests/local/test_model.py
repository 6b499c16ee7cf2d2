import json

import pytest

from smg.errors import SetupError
from smg.local.model import load


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForTokenClassification"]}, "neither generate"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "no file named"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(tmp_path, capsys, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=words):
        load(str(tmp_path))
    assert capsys.readouterr().out == ""  # nor does it ask anything
