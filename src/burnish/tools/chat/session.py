"""One model's side of a conversation: its messages so far, and its next answer with the tools that this calls."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig, TrainerState

from burnish.config.inference import ChatConfig
from burnish.data.images import LazyImage, attach_images
from burnish.data.messages import END_THINK, IMAGE_PART, REASONING_FIELDS, THINK, Chat, Message
from burnish.data.prompts import Prompt
from burnish.data.response_templates import PARSE_ERRORS, ensure_response_template
from burnish.data.rows import BadRowError, Row
from burnish.data.tokenization import TextTokenizer
from burnish.data.transcript import ToolChat, Transcript, text_of
from burnish.models import CausalLM, Workload, loading
from burnish.models.frozen import FrozenPolicy
from burnish.models.parts import position_limit
from burnish.models.stored import StoredModel
from burnish.rollout.agents import Agent, EpisodeGenerator
from burnish.rollout.completion_text import parse_hidden_reasoning
from burnish.rollout.environments import Toolbox
from burnish.rollout.groups import CompletionGroup
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.tool_calls import EpisodeTools, ToolCall, ToolResult
from burnish.sae.intervening import InterventionHooks
from burnish.sae.interventions import Intervention
from burnish.utils import InputError, logger
from burnish.utils.terms import Round

Show = Callable[[str], None]  # It gets all of an answer's text so far.
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _StreamingGenerator(EpisodeGenerator):
    """Shows one episode as it is sampled, with the results of its tools between the turns."""

    def stream(self, prompt: Prompt, number: int, show: Show, marks_reasoning: bool) -> CompletionGroup:
        self._show, self._earlier, self._turn = show, self._decoder.prefill(prompt), ""
        self._prefix = self._policy.tokenizer.decode(prompt.ids.tolist()) if marks_reasoning else None
        self.sampling = replace(self.sampling, on_token=self._show_turn)
        (group,), _ = self.generate([prompt], Round(number, training=False), 1)
        self._show_turn(self._ids, is_over=True)
        return group

    def _show_turn(self, ids: list[int], is_over: bool = False) -> None:
        self._ids = ids
        self._turn = self._decoder.decode(ids) if self._prefix is None else self._with_tags(ids, is_over)
        self._show(self._earlier + self._turn)

    def _with_tags(self, ids: list[int], is_over: bool) -> str:
        """Return a turn's text with its reasoning in the usual tags. The parser holds back what may begin a tag."""
        tokenizer = self._policy.tokenizer
        parser = tokenizer.get_response_parser(prefix=self._prefix)
        events = list(parser.initial_events)
        with suppress(*PARSE_ERRORS):
            events += parser.feed(tokenizer.decode(ids))
            events += parser.finalize()[1] if is_over else []
        tags = {"region_open": THINK, "region_close": f"{END_THINK}\n"}
        return "".join(
            event.get("text") or tags.get(event["type"], "") * (event["field"] in REASONING_FIELDS) for event in events
        )

    def _start_calls(self, calls: Sequence[ToolCall], tools: EpisodeTools) -> Future[list[ToolResult]]:
        results = (future := super()._start_calls(calls, tools)).result()
        lines = "".join(f"[{result.name} returned: {text_of(result.content)}]\n" for result in results)
        self._earlier, self._ids = f"{self._earlier}{self._turn}\n{lines}", []
        self._show(self._earlier)
        return future


class ChatSession:
    """One model's conversation.

    It has its tokenizer at once, so that bad input is found before `load` reads any weights.
    """

    def __init__(self, stored: StoredModel, args: ChatConfig, toolbox: Toolbox) -> None:
        if stored.is_reward_model:
            raise InputError(f"{stored.name} is a reward model, which writes no answers.")
        self.name, self._args, self._toolbox = stored.name, args, toolbox
        self._policy = FrozenPolicy(stored, args, args.sampling_args(**_own_sampling(stored, args)))
        self._text = TextTokenizer(self._policy.setup.processing_class, args.chat_template_kwargs)
        self._chat = ToolChat(self._text, ())
        self._has_template = self._text.tokenizer.chat_template is not None
        if toolbox.all_tools:
            ensure_response_template(self._text.template)
        self._marks_reasoning = parse_hidden_reasoning(self._text.template)
        if not self._has_template:
            if args.system is not None:
                raise InputError(f"{self.name} has no chat template for a system message. Set chat_template_path.")
            logger.info(f"{self.name} has no chat template, so it continues each line as plain text.")
        self.reset()

    def reset(self) -> None:
        """Begin a new conversation."""
        self.messages: Chat = [] if self._args.system is None else [{"role": "system", "content": self._args.system}]
        # The template gets these, in which text that spells a control token is escaped.
        self._escaped = [
            message | {"content": self._chat.content(message["content"]).value} for message in self.messages
        ]
        self._images: tuple[LazyImage, ...] = ()

    def load(self, interventions: Sequence[Intervention]) -> None:
        """Load the weights, and put the interventions on them."""
        new_tokens = self._policy.args.max_completion_length
        limit = getattr(self._policy.stored.config.get_text_config(), "max_position_embeddings", None)
        self._limit = limit if limit and limit > 0 else None
        policy, model = self._policy.loaded(
            Workload(1, 1).with_sampler(1, min(new_tokens, self._limit or new_tokens), 1, 1)
        )
        assert isinstance(model, CausalLM)
        if interventions:
            hooks = InterventionHooks(interventions, policy.model)
            hooks.check(model)
            hooks.switch(True)
        self._limit = position_limit(policy.model) or self._limit
        agent = Agent(self._toolbox, self._text)
        self._generator = _StreamingGenerator(policy, LocalSampler(model), None, TrainerState(), [], agent)

    def open_images(self, names: Sequence[str]) -> tuple[LazyImage, ...]:
        """Return the images in these files or at these URLs, or raise if the model cannot take them."""
        if names and self._text.image_token is None:
            raise InputError(f"{self.name} takes only text, so leave out the images.")
        row = Row({"prompt": [{"role": "user", "content": ""}], "images": list(names)}, "The message")
        try:
            return attach_images(row, self._text.image_token, self._args.fetch_image_urls, "").lazy_images
        except BadRowError as reason:
            raise row.error(reason) from None

    def prepare(self, text: str, image_names: Sequence[str]) -> Prompt:
        """Return the prompt for an answer to this message. The conversation stays as it is until `keep`."""
        images, content = self.open_images(image_names), self._chat.content(text).value
        row = Row({}, "The message", lazy_images=self._images + images)
        try:
            if not self._has_template:
                (tokens,) = self._text.run_tasks([self._text.encode_prompt(text, row)])
                prompt = Prompt(text, tokens.ids, row)
            else:
                parts = [*[IMAGE_PART] * len(images), {"type": "text", "text": content}]
                chat = [*self._escaped, {"role": "user", "content": parts if images else content}]
                tokens = Transcript(self._chat, chat, self._toolbox.with_tools(row)).tokens()
                prompt = Prompt(chat, tokens.ids, row, images=tokens.images)
        except BadRowError as reason:
            raise row.error(reason) from None
        if self._limit is not None and len(prompt.ids) >= self._limit:
            problem = f"With this message the conversation has {len(prompt.ids):,} tokens"
            raise InputError(f"{problem}, but {self.name} takes {self._limit:,}. Type /reset to begin a new one.")
        return prompt

    def answer(self, prompt: Prompt, number: int, show: Show) -> CompletionGroup:
        """Sample the answer to the message of this `number`, and show it as it grows."""
        return self._generator.stream(prompt, number, show, self._marks_reasoning)

    def keep(self, text: str, group: CompletionGroup) -> None:
        """Add a message and its answer to the conversation."""
        (episode,), sampled = group.episodes, set(group.completions[0].ids.tolist())
        answer: list[Message] = episode.messages or [{"role": "assistant", "content": group.texts[0]}]
        if group.completions[0].is_truncated:
            logger.info(f"The answer of {self.name} is cut off. To allow more, raise max_completion_length.")
        self.messages += [{"role": "user", "content": text}, *answer]
        if not isinstance(group.prompt.text, str):
            self._escaped, self._images = list(group.prompt.text), group.prompt.row.lazy_images
            for message in answer:
                if message["role"] == "tool":
                    content = self._chat.content(message["content"])
                    message, self._images = message | {"content": content.value}, self._images + content.images
                else:
                    message = self._chat.control_tokens.escape_spelled(message, sampled)
                self._escaped.append(message)


def _own_sampling(stored: StoredModel, args: ChatConfig) -> dict[str, Any]:
    """Return how the model's generation config samples. Like `generate`, it is greedy unless that says otherwise."""
    own: dict[str, Any] = {}
    for name in reversed(stored.names):
        with suppress(OSError):  # Not every model has one.
            own = GenerationConfig.from_pretrained(name, **loading.hub_options(stored.options)).to_diff_dict()
    settings = {name: own[name] for name in _SAMPLING_FIELDS if own.get(name) is not None}
    return settings if own.get("do_sample") or args.filters_tokens else settings | {"temperature": 0}
