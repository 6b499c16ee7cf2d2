import pytest
from jinja2.exceptions import SecurityError
from transformers.utils.chat_template_utils import _compile_jinja_template

from smg.prompt.sandbox import compile_template


def variables():
    return {"x": {"z": "a<b & é's", "a": [1, 2.0]}, "d": {"items": 1, "pop": 2, "_p": 3}, "s": " a,b "}


@pytest.mark.parametrize("source", ["{{ x|tojson }}", "{{ x|tojson(ensure_ascii=False) }}"])
def test_tojson_keeps_order_spaces_and_characters(source):
    assert compile_template(source)(variables()) == """{"z": "a<b & é's", "a": [1, 2.0]}"""


@pytest.mark.parametrize(
    "source",
    [
        "{{ x|tojson(indent=2) }}{{ x|tojson(true, separators=(',', ':'), sort_keys=true) }}",
        "{{ x.z }}{{ x.nope }}{{ x.nope is defined }}{{ x.get('q', 5) }}{{ d.items()|list }}{{ d._p }}{{ d.pop }}",
        "{% for p in s.strip().split(sep=',') %}{% set q = p %}"
        "{{ q.upper() }}{{ loop.last }}{{ loop.nextitem }}{% endfor %}",
        "{% for i in range(5) %}{% if i==1 %}{% continue %}{% elif i==3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
        "{% set n = namespace(a=1, self=[2]) %}{% set n.a = n.a + 1 %}{{ n.a }}{{ n.self }}{{ n.b }}{{ n.__class__ }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "  {% if true %}\n{{ strftime_now('%Y')|length }}{{ dict(a=1) }}{{ dict.fromkeys('a') }}\n  {% endif %}\n",
        "{{ '{}!'.format(1) }}{{ s.__class__ }}{{ x.__class__ }}",
    ],
)
def test_output_equals_that_of_transformers(source):
    assert compile_template(source)(variables()) == _compile_jinja_template(source).render(variables())


@pytest.mark.parametrize(
    "source",
    [
        "{{ x.pop('z') }}",
        "{{ x.a.append(1) }}",
        "{{ s.__class__.__mro__ }}",
        "{{ x.get.__self__.clear() }}",
        "{{ '{0.__class__.__mro__}'.format(s) }}",
        "{% for i in s %}{{ loop._iterator.x }}{% endfor %}",
        "{{ namespace(__html__=1) }}",
    ],
)
def test_a_template_stays_in_the_sandbox(source):
    with pytest.raises(SecurityError):
        compile_template(source)(variables())
