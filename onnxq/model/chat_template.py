"""Hugging Face chat templates, rendered without transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxq.errors import InputError

# This block marks the assistant's words for training; here it only has to render its body.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: dict[str, str]
) -> str:
    """The prompt for the next reply. A template is a stranger's code, so it is sandboxed."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    try:
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template
        )
        return environment.from_string(source, helpers).render(
            special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except Exception as error:  # a template can raise whatever an expression can
        raise InputError(f"the chat template failed: {error}. --no-chat skips it") from error
