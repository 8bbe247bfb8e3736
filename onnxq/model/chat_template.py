"""From messages to tokens, by a Hugging Face chat template, without transformers."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from onnxq.errors import InputError, warn
from onnxq.model.chat_messages import Message, as_parts, checked_messages, plain_data, text_of
from onnxq.model.chat_renderer import LimitError, RenderError, render
from onnxq.model.chat_tokens import ControlTokens
from onnxq.model.config_files import Source, find_file, read_config
from onnxq.model.generation_config import GenerationConfig

_DEFAULT, _TOOL_USE = "default", "tool_use"  # a model may have a template by each name
_TEMPLATE_FILES = {
    _DEFAULT: "chat_template.jinja",
    _TOOL_USE: "additional_chat_templates/tool_use.jinja",
}
_PROBE = "3141592653"  # with its number, stands for a message's text; no change of case alters it


class ChatTemplate:
    def __init__(
        self, templates: Mapping[str, str], tokenizer: Tokenizer, special_tokens: Mapping[str, str]
    ) -> None:
        self._templates, self._special_tokens = templates, special_tokens
        self._control = ControlTokens(tokenizer, "\0".join(templates.values()))
        # An endless template is refused here, and not once for each of many conversations.
        with suppress(RenderError):
            _render(templates[_DEFAULT], {"messages": [{"role": "user", "content": "a"}]})

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        expand_images: Callable[[str], str] | None = None,
    ) -> list[int]:
        """The conversation's tokens. `arguments` go to the template, such as enable_thinking.

        `expand_images` edits the rendered text, whose control tokens are all the template's own.
        """
        template = self._templates[_DEFAULT]
        if tools is not None:
            template = self._templates.get(_TOOL_USE, template)
        hidden: list[str] = []
        turns = [
            self._control.hide(message, hidden, keep_markup=message["role"] == "assistant")
            for message in checked_messages(messages, images=bool(expand_images))
        ]
        variables: dict[str, Any] = {**self._special_tokens, "documents": None}
        variables["add_generation_prompt"] = add_generation_prompt
        for name, value in _checked_arguments(template, tools, arguments or {}).items():
            is_token = name in self._special_tokens
            variables[name] = value if is_token else self._control.hide(value, hidden)
        try:
            turns = _in_the_form_that_is_read(template, turns, variables)
            text = _render(template, variables | {"messages": turns})
        except RenderError as error:
            raise InputError(f"the chat template failed: {error}") from error
        return self._control.encode(expand_images(text) if expand_images else text, hidden)


def _render(template: str, variables: Mapping[str, Any]) -> str:
    try:
        return render(template, variables)
    except LimitError as error:
        raise InputError(f"the chat template {error}") from error


def _checked_arguments(
    template: str, tools: Sequence[Any] | None, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The tools and the arguments, as plain data."""
    if isinstance(tools, Sequence) and any(map(callable, tools)):
        raise InputError(
            "a tool must be a JSON schema; transformers.utils.get_json_schema makes a function's"
        )
    schemas = plain_data(tools, "the list of tools")
    if not isinstance(schemas, list | None) or not all(isinstance(s, dict) for s in schemas or ()):
        raise InputError("the tools must be a list of JSON schemas, each an object")
    words = set(re.findall(r"\w+", template))
    if schemas and "tools" not in words:
        raise InputError("the model's chat template takes no tools")
    named = plain_data(arguments, "the template's arguments")
    for name in named:
        if name in ("messages", "tools"):
            raise InputError(f"'{name}' has an option of its own, and is no template argument")
        if name not in words:
            warn(f"the chat template does not use the argument '{name}'")
    return named | {"tools": schemas}


def _in_the_form_that_is_read(
    template: str, messages: list[dict[str, Any]], variables: dict[str, Any]
) -> list[dict[str, Any]]:
    """The messages, with each content as a string or as parts, whichever the template reads.

    Given the other form, a template may fail, drop the text, or print a Python list. So it is
    first tried on stand-ins for the texts, until a choice of forms shows them all.
    """
    contents = {at: message.get("content") for at, message in enumerate(messages)}
    texts = {at: text for at, content in contents.items() if (text := text_of(content)) is not None}
    given = {at for at in texts if isinstance(contents[at], list)}

    def with_contents(new: Mapping[int, str], in_parts: set[int]) -> list[dict[str, Any]]:
        shaped = {at: as_parts(text) if at in in_parts else text for at, text in new.items()}
        return [m | {"content": shaped[at]} if at in new else m for at, m in enumerate(messages)]

    def lost(in_parts: set[int]) -> set[int] | None:
        """The messages that are not shown; None if the template fails."""
        probes = {at: f"{_PROBE}{at:06}" if text else "" for at, text in texts.items()}
        try:
            text = _render(template, variables | {"messages": with_contents(probes, in_parts)})
        except RenderError:
            return None
        shown = set(re.findall(rf"(?<!'text': '){_PROBE}\d{{6}}", text))
        return {at for at, probe in probes.items() if probe and probe not in shown}

    in_parts, missing = given, lost(given)
    for choice in (set(), set(texts), given ^ (missing or set())):
        if missing == set():
            break
        others = lost(choice)
        if others is not None and (missing is None or len(others) < len(missing)):
            in_parts, missing = choice, others
    # Templates leave out some of the assistant's words by design, such as those beside a tool call.
    if roles := {messages[at]["role"] for at in missing or ()} - {"assistant"}:
        warn(f"the chat template leaves out messages of the role {', '.join(sorted(roles))}")
    return with_contents({at: texts[at] for at in given ^ in_parts}, in_parts)


def find_chat_template(places: Sequence[Source], tokenizer: Tokenizer) -> ChatTemplate | None:
    """That of the first of `places` to have one."""
    templates = next(filter(None, map(_templates_in, places)), None)
    if templates is None:
        return None
    if _DEFAULT not in templates:
        raise InputError(f"the model has several chat templates, and none is named {_DEFAULT}")
    return ChatTemplate(templates, tokenizer, GenerationConfig(places).special_tokens())


def _templates_in(place: Source) -> dict[str, str]:
    """By name."""
    if find_file(place, _TEMPLATE_FILES[_DEFAULT]):
        paths = {name: find_file(place, file) for name, file in _TEMPLATE_FILES.items()}
        return {name: _read_text(path) for name, path in paths.items() if path}
    files = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
    found = (read_config(place, file).get("chat_template") for file in files)
    templates: Any = next(filter(None, found), {})
    if isinstance(templates, list):
        templates = {t.get("name"): t.get("template") for t in templates if isinstance(t, dict)}
    elif not isinstance(templates, dict):
        templates = {_DEFAULT: templates}
    if not all(isinstance(template, str) for template in templates.values()):
        raise InputError("the model's chat_template is not text")
    return dict(templates)


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error
