"""The `{% generation %}` tags with which a chat template marks the assistant's tokens, and whether they are right."""

import re

import numpy as np

from burnish.data.batching import Ids
from burnish.data.chat import ChatTemplate, probe_message
from burnish.data.checks import Part, contains, parts
from burnish.data.conversation import Conversation
from burnish.data.messages import Chat, assistant_indices
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import common_prefix
from burnish.data.turns import render_turn


class GenerationTags:
    """Reads the assistant's tokens from a template's generation tags, and tells whether those can be trusted."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self.are_present = re.search(r"\{%-?\s*generation\s*-?%\}", template.source) is not None
        self._is_sound: dict[object, bool] = {}  # by a row's options

    def mark(self, conversation: Conversation) -> tuple[Ids, np.ndarray]:
        """Return a chat's ids, and which of them the tags mark."""
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = conversation.render(conversation.messages, **options)
        return np.array(encoded["input_ids"], np.int32), np.array(encoded["assistant_masks"], np.bool_)

    def hold_answers(self, ids: Ids, mask: np.ndarray, messages: Chat, missing: set[Part]) -> bool:
        """Return whether every answer has one marked stretch, with all its parts that are not `missing` anyway."""
        indices, spans = assistant_indices(messages), _spans(mask)
        for index, (start, stop) in zip(indices, spans, strict=False):
            text = self._tokenizer.decode(ids[start:stop].tolist(), clean_up_tokenization_spaces=False)
            if not all(Part(index, name) in missing or contains(text, part) for name, part in parts(messages[index])):
                return False
        return len(indices) == len(spans)

    def end_in_stops(self, ids: Ids, mask: np.ndarray) -> bool:
        """Return whether every marked stretch has a stop token."""
        is_stop = np.isin(ids, self._template.stop_token_ids)
        if not self._template.stop_token_ids:
            return not self._template.answer_ending.missing
        return all(is_stop[start:stop].any() for start, stop in _spans(mask))

    def are_sound(self, conversation: Conversation) -> bool:
        """Return whether the tags can be trusted under a row's options."""
        key = conversation.options_key
        if key not in self._is_sound:
            self._is_sound[key] = self._probe(conversation.options)
        return self._is_sound[key]

    def _probe(self, options: dict[str, object]) -> bool:
        """Return whether the tags mark, in a chat of two turns, all from each generation prompt to a stop token."""
        if not self.are_present or not self._tokenizer.is_fast:
            return False
        try:
            chat = [probe_message(role) for role in ("user", "assistant") * 2]
            conversation = Conversation.of(chat, Row({"chat_template_kwargs": options}, ""), self._template)
            ids, mask = self.mark(conversation)
            prompts = [conversation.render(conversation.messages[:stop], add_generation_prompt=True) for stop in (1, 3)]
            turn = render_turn(conversation, conversation.messages[:3], conversation.messages[3:])
            if turn.text != conversation.render(conversation.messages):
                return False
            has_header = prompts[0] != conversation.render(conversation.messages[:1])
        except BadRowError:  # The probe is not a chat for this template, so its author knows better.
            return True
        prompt_ids, spans = self._tokenizer(prompts, add_special_tokens=False)["input_ids"], _spans(mask)
        for prompt, (start, _) in zip(prompt_ids, spans, strict=False):
            if common_prefix(ids[:start], prompt) < len(prompt) or (has_header and start > len(prompt)):
                return False
        return len(spans) == 2 and self.end_in_stops(ids, mask)


def _spans(mask: np.ndarray) -> np.ndarray:
    """Return the start and the stop of every run of true values, [runs, 2]."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
