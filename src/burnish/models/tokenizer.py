"""Bringing a tokenizer and a model into line with a run's template and special tokens."""

from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from burnish.config.settings import as_list
from burnish.config.training import LanguageModelConfig
from burnish.models.loading import load_tokenizer
from burnish.utils.errors import InputError

_TEMPLATE_SUFFIXES = (".jinja", ".j2")


def configure_tokenizer(tokenizer: Any, args: LanguageModelConfig) -> list[int]:
    """Apply the run's settings, and return the ids of the tokens that its template brought along."""
    known = len(tokenizer)
    if args.chat_template_path is not None:
        _adopt_template(tokenizer, args.chat_template_path, args.trust_remote_code)
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"{name} cannot be {token!r}: the tokenizer has no such token.")
            setattr(tokenizer, name, token)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return list(range(known, len(tokenizer)))


def _adopt_template(tokenizer: Any, source: str, trust_remote_code: bool) -> None:
    if source.endswith(_TEMPLATE_SUFFIXES) or Path(source).is_file():
        try:
            tokenizer.chat_template = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read chat_template_path: {error}.") from None
        return
    donor = load_tokenizer(source, {"trust_remote_code": trust_remote_code})
    if donor.chat_template is None:
        raise InputError(f"chat_template_path names {source}, which has no chat template.")
    tokenizer.chat_template = donor.chat_template
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_tokens([each for each in donor.added_tokens_decoder.values() if each.content not in vocabulary])
    tokenizer.eos_token = donor.eos_token


def align_model(model: Any, tokenizer: Any, new_tokens: list[int]) -> None:
    """Make room for new tokens, and let `generate` stop where the model is taught to."""
    if new_tokens and len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=model.device.type != "meta")
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        generation.eos_token_id = list(eos_token_ids(model, tokenizer)) or None
        if generation.pad_token_id is None:
            generation.pad_token_id = tokenizer.pad_token_id


def eos_token_ids(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Every token that ends an answer: the tokenizer's, the model's and the chat template's."""
    shipped = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [*as_list([] if shipped is None else shipped), tokenizer.eos_token_id, _end_of_turn(tokenizer)]
    return tuple(dict.fromkeys(each for each in ids if each is not None))


def _end_of_turn(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
    try:
        ending = tokenizer.apply_chat_template(chat, tokenize=False).partition("\ue000")[2]
    except Exception:  # there is no template, or it has rules of its own about chats
        return None
    first = tokenizer.encode(ending.lstrip(), add_special_tokens=False)[:1]
    return first[0] if first and first[0] in tokenizer.added_tokens_decoder else None


def check_same_vocabulary(role: str, model: Any, other: Any, tokenizer: Any, other_tokenizer: Any) -> None:
    """Refuse a reference or a teacher whose ids mean other tokens."""
    ours, theirs = (each.get_input_embeddings().weight.shape[0] for each in (model, other))
    if ours != theirs:
        raise InputError(f"The {role} has another vocabulary: {theirs:,} tokens against the model's {ours:,}.")
    if other_tokenizer is not None:
        # Special tokens are often renamed between a base model and its chat version.
        added = tokenizer.added_tokens_decoder.keys() | other_tokenizer.added_tokens_decoder.keys()
        differing = {index for _, index in tokenizer.get_vocab().items() ^ other_tokenizer.get_vocab().items()} - added
        if differing:
            raise InputError(f"The {role} has another vocabulary: {len(differing):,} of its ids mean other tokens.")


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. A character that takes several belongs to the last."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return [tokenizer.decode([each]) for each in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, each) or "" for each in ids]


def token_name(tokenizer: Any, token: int) -> str:
    """Its text in the middle of a line, or for a part of a character its entry in the vocabulary."""
    before = tokenizer.encode("a", add_special_tokens=False)
    return token_texts(tokenizer, [*before, token])[-1] or str(tokenizer.convert_ids_to_tokens(token))
