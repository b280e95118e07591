"""Writes the chat templates so that llama.cpp gives them the variables that transformers does."""

import json
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import QUESTION, ChatTemplate


def convert_templates(tokenizer: Tokenizer, lead: str) -> dict[str, Any]:
    """Return the file's metadata for the default template and the named ones. Each writes `lead` first."""
    if not (sources := tokenizer.chat_template):
        return {}
    variables = _variables(tokenizer)
    metadata: dict[str, Any] = {}
    for name, source in (sources if isinstance(sources, dict) else {"default": sources}).items():
        start = "".join(f"{{% set {key} = {value} %}}" for key, value in variables.items() if key in source)
        start += f"{{{{ '{lead}' }}}}" if lead else ""
        metadata["tokenizer.chat_template" + f".{name}" * (name != "default")] = start + source
        if name != "default":
            metadata.setdefault("tokenizer.chat_templates", []).append(name)
    return metadata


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
