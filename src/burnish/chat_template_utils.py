"""TRL's helpers for chat templates, with its results."""

from itertools import count

from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from burnish.data.chat import ChatTemplate
from burnish.data.response_templates import add_response_template
from burnish.data.tokenization import ProcessingClass, tokenizer_of
from burnish.models.tokenizer import load_chat_template


def clone_chat_template(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    source_tokenizer_path: str,
    resize_to_multiple_of: int | None = 64,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, list[int]]:
    """Take over another tokenizer's template, added tokens and EOS, and resize the model's embeddings to them.

    Spare rows get tokens named `<extra_id_N>`. Return the model, the tokenizer and the ids of all new tokens.
    """
    original_size = len(tokenizer)
    load_chat_template(tokenizer, str(source_tokenizer_path), trust_remote_code=False)
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    embeddings = model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of)
    vocabulary = tokenizer.get_vocab()
    names = (name for number in count() if (name := f"<extra_id_{number}>") not in vocabulary)
    tokenizer.add_tokens([AddedToken(next(names)) for _ in range(len(embeddings.weight) - len(tokenizer))])
    return model, tokenizer, list(range(original_size, len(tokenizer)))


def add_response_schema(processing_class: ProcessingClass) -> ProcessingClass:
    """Give the tokenizer the `response_template` with which `parse_response` reads its chat template's turns."""
    tokenizer = tokenizer_of(processing_class)
    tokenizer.chat_template = tokenizer.chat_template or processing_class.chat_template
    add_response_template(ChatTemplate(tokenizer))
    return processing_class


def supports_tool_calling(processing_class: ProcessingClass) -> bool:
    """Return whether the chat template renders a tool call's name and arguments, and the tool's result."""
    return processing_class.chat_template is not None and ChatTemplate(processing_class).renders_tool_use
