"""A row's chat with its tools and options, ready for a chat template."""

from dataclasses import dataclass
from typing import Any, Self

from burnish.data.chat import TEMPLATE_ERRORS, ChatTemplate
from burnish.data.messages import IMAGE_PART, Chat, parse_json
from burnish.data.rows import BadRowError, Row, json_type_name
from burnish.utils import first_line


@dataclass(frozen=True, slots=True)
class Conversation:
    """A row's adapted messages, with all else that the template gets from the row."""

    template: ChatTemplate
    messages: Chat
    tools: list[object] | None
    options: dict[str, object]
    row: Row

    @classmethod
    def of(cls, chat: Chat, row: Row, template: ChatTemplate) -> Self:
        """Return a row's chat and tools in the form that a template reads."""
        if template.tokenizer.chat_template is None:
            raise BadRowError("it is a chat, but the tokenizer has no chat template. Set chat_template_path")
        tools, options = template_arguments(row)
        tools = tools or template.tools
        messages, wrapped = list(map(template.adapt, chat)), tools and list(map(template.adapt_tool, tools))
        is_changed = messages != chat and messages != list(map(template.with_parts, chat))
        row.report.is_corrected |= is_changed or wrapped != tools or template.needs_null_content(messages)
        return cls(template, messages, wrapped, options, row)

    @property
    def options_key(self) -> tuple[object, ...]:
        """The options as a key for what probes find. Of a long value, such as documents, only its presence counts."""
        return tuple((name, text) if len(text := repr(value)) < 32 else name for name, value in self.options.items())

    def render(self, messages: Chat, **options: object) -> Any:
        """Render these or other adapted messages, by default to a string."""
        if not messages:
            raise BadRowError("it has a chat with no messages")
        template = self.template
        try:
            rendered = template.apply(messages, self.tools, **self.options | options)
        except TEMPLATE_ERRORS as error:
            raise BadRowError(f"the chat template refuses it: {first_line(error)}") from None
        if self.row.lazy_images and isinstance(rendered, str):
            images = sum(turn["content"].count(IMAGE_PART) for turn in messages if isinstance(turn["content"], list))
            if rendered.count(template.image_token) < images:
                raise BadRowError("the chat template leaves out its images")
        return rendered


def template_arguments(row: Row) -> tuple[list[object] | None, dict[str, object]]:
    """Return a row's `tools` and `chat_template_kwargs`."""
    options = dict(_json_column(row, "chat_template_kwargs", dict) or {})
    tools = options.pop("tools", None)
    return _json_column(row, "tools", list) or tools, options


def _json_column(row: Row, column: str, expected: type) -> Any:
    value = row.get(column)
    if isinstance(value, str) and value:
        value = parse_json(value, f"{column!r} is text that")
    if value and not isinstance(value, expected):
        raise BadRowError(f"{column!r} must be {json_type_name(expected())}, not {json_type_name(value)}")
    return value or None
