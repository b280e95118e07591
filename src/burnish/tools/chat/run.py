"""`burnish.chat`, which holds a conversation with one model, or with several side by side."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

from burnish.config.inference import ChatConfig
from burnish.config.settings import as_list
from burnish.data.messages import Chat
from burnish.models.stored import StoredModel
from burnish.rollout.environments import Toolbox
from burnish.rollout.tool_calls import Tool
from burnish.sae.interventions import Watch, as_interventions
from burnish.tools.chat.session import ChatSession
from burnish.tools.chat.terminal import read_messages, showing_answers
from burnish.utils import InputError, logger
from burnish.utils.hardware import find_device, tuned_cpu_allocator
from burnish.utils.seeds import preserve_rng_state

Name = str | PathLike[str]
_HELP = "Type /image FILE to add an image to your next message, /reset to begin anew, and /exit or Ctrl-D to leave."


def chat(
    models: Name | Sequence[Name], messages: str | Iterable[str] | None = None, *, tools: Iterable[Tool] | None = None,
    **settings: Any,
) -> Chat | list[Chat]:  # fmt: skip
    """Print the answers of a model, an adapter or a checkpoint as they are sampled, and return the conversation.

    `messages` are the user's, by default the lines of standard input. A list of models gives a list of conversations.
    `settings` are the flags of `burnish chat`, such as `temperature`, `system` and `images`.
    """
    args, toolbox = ChatConfig(**settings), Toolbox(tools, None)
    interventions = as_interventions(args.interventions)
    if any(isinstance(each, Watch) for each in interventions):
        raise InputError(
            "A chat logs no metrics, so leave out the Watch. `burnish latents` shows what a text turns on."
        )
    stored = StoredModel.open_all(as_list(models), args.load_options, args.base_model_name_or_path)
    if not (sessions := [ChatSession(each, args, toolbox) for each in stored]):
        raise InputError("Name a model, a checkpoint or an adapter to chat with.")
    for session in sessions:
        session.open_images(args.images)
    device = find_device(args.use_cpu)
    with preserve_rng_state(device), tuned_cpu_allocator(device, True):
        for session in sessions:
            session.load(interventions)
        if messages is None:
            _follow_input(sessions, args.images)
        for number, text in enumerate([messages] if isinstance(messages, str) else messages or ()):
            if not isinstance(text, str):
                raise InputError(f"Each of the messages is the user's text, not {type(text).__name__}.")
            _exchange(sessions, text, () if number else args.images, number)
    conversations = [session.messages for session in sessions]
    return conversations if isinstance(models, list | tuple) else conversations[0]


def _follow_input(sessions: Sequence[ChatSession], first_images: Sequence[str]) -> None:
    """At a terminal, a mistake or Ctrl-C loses only the current message."""
    images, is_typed = list(first_images), sys.stdin.isatty()
    if is_typed:
        logger.info(_HELP)
    for number, line in enumerate(filter(str.strip, read_messages())):
        command, _, argument = line.strip().partition(" ")
        try:
            if line.strip() in ("/exit", "/quit"):
                return
            if line.strip() == "/reset":
                images = []
                for session in sessions:
                    session.reset()
            elif command == "/image":
                name = _file_name(argument.strip())
                for session in sessions:
                    session.open_images([name])
                images.append(name)
            else:
                _exchange(sessions, line, images, number)
                images = []
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            logger.warning(str(error) or "The answer is stopped, and the message is left out of the conversation.")


def _file_name(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    if not typed:
        raise InputError("Name the file: /image FILE.")
    with suppress(ValueError):
        if not os.path.lexists(typed) and len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed


def _exchange(sessions: Sequence[ChatSession], text: str, images: Sequence[str], number: int) -> None:
    prompts = [session.prepare(text, images) for session in sessions]
    with showing_answers([session.name for session in sessions]) as shows:
        groups = [
            each.answer(prompt, number, show) for each, prompt, show in zip(sessions, prompts, shows, strict=True)
        ]
    for session, group in zip(sessions, groups, strict=True):
        session.keep(text, group)
