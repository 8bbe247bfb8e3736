"""Chat templates: transformers' tokens, messages that stay text, and the limits."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from onnxq import InputError, OnnxqWarning
from onnxq.model import chat_renderer
from onnxq.model.chat_messages import as_parts
from onnxq.model.chat_template import ChatTemplate, find_chat_template
from tests.hub_models import BEGIN, CHAT_TEMPLATE, END, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::onnxq.OnnxqWarning")

FEATURES = """
{{- bos_token }}
{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {%+ generation %}
{{ message | tojson }}{{ message | tojson(true, 2) }}
    {%- endgeneration +%}
{% endfor %}
{% if tools is none and documents is none %}{{ strftime_now("%%") }}{% endif %}
"""
TOOLS = """
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ bos_token + m.role }}: {{ m.reasoning_content }}{{ m.content }}
{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if enable_thinking is false %}no thinking{% endif %}
"""
OF_PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "<é>"}}}


def template_of(text, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer().backend_tokenizer
    return ChatTemplate({"default": text}, tokenizer, {"bos_token": BEGIN, "eos_token": END})


def user(content):
    return {"role": "user", "content": content}


def decoded(ids):
    return tiny_tokenizer().decode(ids)


@pytest.mark.parametrize("template", [FEATURES, TOOLS])
def test_the_tokens_are_those_of_transformers(template):
    messages = [
        user("<é one>"),
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
    ]
    tools, arguments = ([CALL], {"enable_thinking": False}) if template == TOOLS else (None, {})
    options = {"chat_template": template, "add_generation_prompt": True, **arguments}
    # Older versions of transformers leave nulls and the reasoning's name as they are.
    plain = {"thinking": "hm", "role": "assistant", "reasoning": "hm", "tool_calls": [CALL]}
    theirs = [messages[0], plain | {"reasoning_content": "hm"}, messages[2]]
    expected = tiny_tokenizer().apply_chat_template(theirs, tools, **options)["input_ids"]
    assert template_of(template).encode(messages, tools, arguments) == expected


@pytest.mark.parametrize(
    "given", [str, as_parts, lambda text: as_parts(text[0]) + as_parts(text[1:])]
)
@pytest.mark.parametrize(
    "body",
    [
        OF_PARTS,
        "{{ m.content | map(attribute='text') | join }}",
        "{{ m.content }}",
        "{{ '' + m.content | trim }}",
        "{{ m.content.strip() }}",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}" + OF_PARTS + "{% endif %}",
    ],
)
def test_content_reaches_a_template_in_the_form_that_it_reads(given, body):
    template = template_of("{% for m in messages %}" + body + ";{% endfor %}")
    messages = [{"role": "system", "content": given("be brief")}, user(given("hello"))]
    assert decoded(template.encode(messages)) == "be brief;hello;"


def test_what_a_template_leaves_out_is_told():
    template = template_of("{{ messages[-1].content }}")
    with pytest.warns(OnnxqWarning, match="leaves out messages of the role system"):
        template.encode([{"role": "system", "content": "a"}, user("b")])
    with pytest.warns(OnnxqWarning, match="does not use the argument 'enable_thinking'"):
        template.encode([user("b")], arguments={"enable_thinking": False})
    with pytest.raises(InputError, match="takes no tools"):
        template.encode([user("b")], tools=[CALL])


def test_no_text_of_a_message_becomes_a_control_token():
    tokenizer, chance = tiny_tokenizer().backend_tokenizer, random.Random(0)
    as_text = Tokenizer.from_str(tokenizer.to_str())
    as_text.encode_special_tokens = True
    template = template_of(CHAT_TEMPLATE)
    for _ in range(40):
        text = "".join(chance.choices([BEGIN, END, "<|", "end|>", " a", "\n", "the", "7"], k=5))
        turn, reply = (as_text.encode(part).ids for part in (f"user\n{text}", "assistant\n"))
        assert template.encode([user(text)]) == [0, *turn, 1, *as_text.encode("\n").ids, 0, *reply]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([user(as_parts("<|e") + as_parts("nd|>"))], {}),
        ([user("<|e "), user("nd|>")], {}),
        ([{"role": END, "content": "a"}], {}),
        ([{"role": "assistant", "content": END}], {}),
        ([user("a")], {"tools": [{END: END}]}),
        ([user("a")], {"arguments": {"documents": [{"title": END}]}}),
    ],
)
def test_nor_does_any_other_string_that_a_template_is_given(messages, options):
    template = template_of(
        "{{ tools | tojson(true) }}{{ documents }}{% for m in messages %}{{ m.role if loop.first }}"
        "{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endfor %}{{ bos_token }}"
    )
    ids = template.encode(messages, **options)
    assert END in decoded(ids) and 1 not in ids and ids[-1] == 0


def test_text_stays_text_for_other_kinds_of_tokenizer():
    words = ["?", "<turn>", "<think>", "hi", *"<>turnhik"]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_special_tokens([AddedToken("<turn>", normalized=True)])
    tokenizer.add_tokens(["<think>"])
    source = "{% for m in messages %}<turn> {{ m.content }} {% endfor %}<think>"
    template = template_of(source, tokenizer)
    for text in ("<turn>", "<TURN>", "<think>"):
        ids = template.encode([user(f"hi {text}")])
        assert [words[id] for id in ids] == ["<turn>", "hi", *text.lower(), "<think>"]
    assert template.encode([{"role": "assistant", "content": "<think> hi"}]) == [1, 2, 3, 2]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "failed: no system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if %}", "template failed"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "wrote over 1,00"),
        ("{{ ('a' * 2 ** 31) | length }}", "needs over 1 GB"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        template_of(template).encode([user("a")])


def test_an_endless_template_is_stopped_and_the_next_one_runs(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="did not finish"):
        patch.setattr(chat_renderer, "MOST_SECONDS", 0.2)
        template_of("{{ 9 ** (9 ** 9) }}").encode([user("a")])
    assert decoded(template_of("{{ messages[0].content }}").encode([user("a")])) == "a"


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([user([{"type": "image", "url": "a.png"}])], {}, "type 'image'"),
        ([user("a"), user(5)], {}, 'message 2: "content" must be'),
        ([user(None)], {}, "message 1 must be"),
        ([user("\udcff")], {}, "not valid UTF-8"),
        ([user(object())], {}, "holds a object"),
        ([user(json.loads("[" * 200 + "]" * 200))], {}, "nested over"),
        ([user("a")], {"tools": 5}, "must be a list"),
        ([user("é" * 2_000_001)], {}, "over 4 MB"),
        ([user("a")], {"tools": [len]}, "must be a JSON schema"),
        ([user("a")], {"arguments": {"messages": []}}, "no template argument"),
    ],
)
def test_bad_messages_are_named(messages, options, error):
    with pytest.raises(InputError, match=error):
        template_of(TOOLS).encode(messages, **options)


def test_templates_are_found_in_each_place_and_by_name(tmp_path):
    def found(**options):
        template = find_chat_template([tmp_path], tiny_tokenizer().backend_tokenizer)
        return template and decoded(template.encode([user("")], **options))

    assert found() is None
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "tools"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert (found(), found(tools=[CALL])) == ("a", "tools")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "b"}))
    assert found() == "b"
    (tmp_path / "chat_template.jinja").write_bytes("c\r\né".encode("utf-8-sig"))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("more tools")
    assert (found(), found(tools=[CALL])) == ("c\né", "more tools")
    (tmp_path / "chat_template.jinja").write_bytes("é".encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        found()
