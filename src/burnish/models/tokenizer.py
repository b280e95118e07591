"""Applying a run's chat template and special tokens to a tokenizer and a model, and decoding single tokens."""

from pathlib import Path

from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.config.language_model import LanguageModelConfig
from burnish.config.settings import as_list
from burnish.data.chat import stop_token_ids
from burnish.models.loading import load_tokenizer
from burnish.models.parts import Model, embedding_rows, position_limit
from burnish.utils import InputError

_PROBE_TEXT = "The sky is blue, and 2 + 2 = 4."


def configure_tokenizer(tokenizer: Tokenizer, args: LanguageModelConfig) -> list[int]:
    """Apply the run's chat template and special tokens, and return the ids of the tokens that this added."""
    original_size = len(tokenizer)
    if args.chat_template_path is not None:
        load_chat_template(tokenizer, args.chat_template_path, args.trust_remote_code)
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"{name} cannot be {token!r}: the tokenizer has no such token.")
            setattr(tokenizer, name, token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return list(range(original_size, len(tokenizer)))


def load_chat_template(tokenizer: Tokenizer, source: str, trust_remote_code: bool) -> None:
    """Take the template of a Jinja file, or that of another tokenizer with its added tokens and its EOS."""
    original = tokenizer.chat_template
    if source.endswith((".jinja", ".j2")) or Path(source).is_file():
        try:
            tokenizer.chat_template = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read chat_template_path: {error}.") from None
        if tokenizer.chat_template != original:  # Its way to parse responses was that of the other template.
            tokenizer.response_template = None
        return
    donor = load_tokenizer(source, {"trust_remote_code": trust_remote_code})
    if donor.chat_template is None:
        raise InputError(f"chat_template_path names {source}, which has no chat template.")
    tokenizer.chat_template, tokenizer.response_template = donor.chat_template, donor.response_template
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_tokens([token for token in donor.added_tokens_decoder.values() if token.content not in vocabulary])
    tokenizer.eos_token = donor.eos_token


def align_model(model: Model, tokenizer: Tokenizer, resizes: bool, sets_eos: bool) -> None:
    """Make `generate` stop where the model is trained to. If it `resizes`, give every token a row of the embeddings."""
    if resizes and len(tokenizer) > embedding_rows(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=model.device.type != "meta")
    config = model.config.get_text_config()
    if sets_eos:
        config.eos_token_id = tokenizer.eos_token_id
    if getattr(config, "pad_token_id", None) is None and has_row(model, tokenizer.pad_token_id):
        config.pad_token_id = tokenizer.pad_token_id
    if (generation := getattr(model, "generation_config", None)) is not None:
        chosen = [tokenizer.eos_token_id] if sets_eos else []
        generation.eos_token_id = list(dict.fromkeys([*chosen, *eos_token_ids(model, tokenizer)])) or None
        if generation.pad_token_id is None and has_row(model, tokenizer.pad_token_id):
            generation.pad_token_id = tokenizer.pad_token_id


def probe_ids(model: Model, tokenizer: Tokenizer) -> Tensor:
    """Return the tokens on which two forms of a model are compared, as [1, tokens]."""
    ids = tokenizer(_PROBE_TEXT, return_tensors="pt")["input_ids"][:, : position_limit(model)]
    return ids.clamp(max=model.config.get_text_config().vocab_size - 1)


def has_row(model: Model, token: int | None) -> bool:
    """Return whether the model's embeddings have a row for a token."""
    return token is not None and token < embedding_rows(model)


def eos_token_ids(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return every token that ends a completion: the model's, the tokenizer's and the chat template's."""
    model_ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [*as_list([] if model_ids is None else model_ids), tokenizer.eos_token_id, *stop_token_ids(tokenizer)]
    return tuple(dict.fromkeys(token for token in ids if token is not None))


def check_same_vocabulary(
    role: str, model: Model, other: Model, tokenizer: Tokenizer, other_tokenizer: Tokenizer | None
) -> None:
    """Raise if the token ids of a reference or teacher model stand for other tokens than the model's."""
    ours, theirs = embedding_rows(model), embedding_rows(other)
    if ours != theirs:
        raise InputError(f"The {role} has another vocabulary: vocab_size is {theirs:,} against {ours:,}.")
    if other_tokenizer is not None:
        # Special tokens are often renamed between a base model and its chat version.
        added = tokenizer.added_tokens_decoder.keys() | other_tokenizer.added_tokens_decoder.keys()
        differing = {index for _, index in tokenizer.get_vocab().items() ^ other_tokenizer.get_vocab().items()} - added
        if differing:
            raise InputError(f"The {role} has another vocabulary: {len(differing):,} of its ids mean other tokens.")


def token_texts(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Return the text that every token adds. A character that takes several tokens goes to the last of them."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return [tokenizer.decode([token]) for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Return a token's text in the middle of a line, or its vocabulary entry if it is only part of a character."""
    before = tokenizer.encode("a", add_special_tokens=False)
    return token_texts(tokenizer, [*before, token])[-1] or str(tokenizer.convert_ids_to_tokens(token))
