"""Writes the chat templates so that llama.cpp gives them the variables that transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import QUESTION, ChatTemplate
from burnish.utils import InputError


def set_variables(tokenizer: Tokenizer, values: Mapping[str, Any]) -> None:
    """Write `chat_template_kwargs` into the tokenizer's templates, so that whatever runs the file has them."""
    if not values:
        return
    sources = tokenizer.chat_template or ""
    if unknown := [key for key in values if not (key.isidentifier() and key in str(sources))]:
        raise InputError(f"chat_template_kwargs has {unknown[0]!r}, which the chat template does not read.")
    literals = {
        key: "none" if value is None else json.dumps(value, ensure_ascii=False) for key, value in values.items()
    }
    if isinstance(sources, dict):
        tokenizer.chat_template = {name: _with_variables(source, literals) for name, source in sources.items()}
    else:
        tokenizer.chat_template = _with_variables(sources, literals)


def convert_templates(tokenizer: Tokenizer, lead: str) -> tuple[dict[str, Any], list[str]]:
    """Return the file's metadata for the default template and the named ones, and notes. Each writes `lead` first."""
    if not (sources := tokenizer.chat_template):
        return {}, []
    variables = _variables(tokenizer)
    metadata: dict[str, Any] = {}
    for name, source in (sources if isinstance(sources, dict) else {"default": sources}).items():
        key = "tokenizer.chat_template" if name == "default" else f"tokenizer.chat_template.{name}"
        metadata[key] = _with_variables(source, variables, lead)
        if name != "default":
            metadata.setdefault("tokenizer.chat_templates", []).append(name)
    advice = "For another value, export with chat_template_kwargs."
    fixed = [key for key in ("date_string", "enable_thinking") if key in variables]
    return metadata, [f"llama.cpp would set {key} itself, so the file keeps its default. {advice}" for key in fixed]


def _with_variables(source: str, variables: Mapping[str, str], lead: str = "") -> str:
    """A statement would swallow a line break after it, so an expression comes last."""
    start = "".join(f"{{% set {key} = {value} %}}" for key, value in variables.items() if key in source)
    return f"{start}{{{{ '{lead}' }}}}{source}" if lead or (start and source[:1] == "\n") else start + source


def _variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Return a Jinja expression for each variable that llama.cpp would get wrong."""
    tokens, template = tokenizer.special_tokens_map, ChatTemplate(tokenizer)
    variables = {key: json.dumps(text, ensure_ascii=False) for key, text in tokens.items()}
    for key in ("bos_token", "eos_token"):  # It has only these two tokens, and has them even if the tokenizer does not.
        if variables.pop(key, None) is None:
            variables[key] = "undefined"
    # It also sets these. Llama 3.1 would then get today's date in place of the one that it was trained with.
    extra = {"date_string": f"{datetime.now():%d %b %Y}", "enable_thinking": True}
    trained = template.try_apply([QUESTION], None, add_generation_prompt=True)
    for key, value in extra.items():
        if template.try_apply([QUESTION], None, add_generation_prompt=True, **{key: value}) != trained:
            variables[key] = "undefined"
    return variables
