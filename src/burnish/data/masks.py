"""Decides which tokens of a completion or a chat are trained, and where a chat has to branch to keep all of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from burnish.data.batching import Ids, Request, Task
from burnish.data.chat import shared_length
from burnish.data.checks import REASONING, Part, report_missing
from burnish.data.conversation import Conversation
from burnish.data.generation_tags import GenerationTags
from burnish.data.messages import (
    END_THINK,
    KNOWN_ROLES,
    Chat,
    Text,
    assistant_indices,
    content_text,
    has_weights,
    has_zero_weight,
    is_plain,
)
from burnish.data.rows import Row
from burnish.data.sequence import TokenSequence, common_prefix
from burnish.data.tokenization import TextTokenizer
from burnish.data.turns import Turn, context_length, missing_ending, render_turn, render_turns
from burnish.utils.lazy import LazySequence

_MANY_TURNS = 16
_NO_IDS = np.zeros(0, np.int32)


class LossMasks:
    """Tokenizes a text or a chat, and marks the tokens that are trained.

    A row gives several sequences where the template rewrites earlier turns. A batch shares their prefixes.
    """

    def __init__(self, text: TextTokenizer) -> None:
        self._text, self._template, self._checks = text, text.template, text.checks
        self._tags = GenerationTags(text.template)

    def whole(self, content: Text, row: Row) -> Task[list[TokenSequence]]:
        """Train all of a string or a chat."""
        if isinstance(content, str):
            return [(yield from self._text.whole(content, row))]
        conversation = self._text.conversation(content, row)
        messages = conversation.messages
        text = conversation.render(messages)
        missing = self._checks.missing(conversation, messages, text)
        if self._needs_turns(conversation, missing, 0):
            turns, missing = self._turns_with_context(conversation, 0)
        else:
            ending = missing_ending(self._template, messages[-1], text)
            row.report.is_corrected |= bool(ending)
            turns = [Turn("", text + ending)]
        report_missing(row, missing)
        return (yield from self._encode(turns, row))

    def completion(self, prompt: Text, completion: Text, row: Row) -> Task[tuple[TokenSequence, int]]:
        """Return one sequence that trains a completion, and where that starts."""
        if has_zero_weight(completion):
            row.report.warnings.add("a message with the weight 0 is trained, since only SFT reads weights")
        sequences, start = yield from self.completion_branches(prompt, completion, row, may_branch=False)
        return sequences[0], start

    def completion_branches(
        self, prompt: Text, completion: Text, row: Row, may_branch: bool = True
    ) -> Task[tuple[list[TokenSequence], int]]:
        """Train all of a completion. In the first sequence, it starts at the first token that the prompt lacks."""
        full = self._text.concatenated(prompt, completion)
        if isinstance(full, str):
            prefix = yield from self._text.encode_prompt(prompt, row)
            sequence = yield from self._text.whole(full, row)
            start = common_prefix(prefix.ids, sequence.ids)
            return [sequence.with_loss_from(start)], start
        conversation, first = self._text.conversation(full, row), len(prompt)
        turn = render_turn(conversation, conversation.messages[:first], conversation.messages[first:])
        missing = self._missing_from_completion(conversation, first, turn)
        sequences: list[TokenSequence] = []
        if len(completion) > 1 and self._needs_turns(conversation, missing, first):
            turns, still_missing = self._turns_with_context(conversation, first)
            branches = yield from self._encode(turns, row)
            if may_branch or len(branches) == 1:
                sequences, missing = branches, still_missing
        sequences = sequences or (yield from self._encode([turn], row))
        report_missing(row, missing)
        start = int(np.append(sequences[0].loss_mask, True).argmax())
        return sequences, start if turn.prompt else 0

    def assistant_turns(self, chat: Chat, row: Row, first: int = 0) -> Task[list[TokenSequence]]:
        """Train every assistant message from index `first` on once, after the prompt that it has at inference."""
        conversation = self._text.conversation(chat, row)
        for message in chat[first:]:
            if message["role"] not in KNOWN_ROLES:
                row.report.warnings.add(f"a message is not trained, since its role is {message['role']!r}")
            elif message.get("tool_responses"):
                row.report.warnings.add("'tool_responses' count as a part of the answer, so write them as messages")
        uses_tags = first == 0 and not has_weights(chat) and self._tags.are_sound(conversation)
        if uses_tags and (sequence := self._from_tags(conversation)) is not None:
            return [sequence]
        indices = [index for index in assistant_indices(chat, first) if chat[index].get("weight") != 0]
        turns = render_turns(conversation, indices)
        row.report.is_corrected |= self._tags.are_present
        report_missing(row, self._missing_from_turns(conversation, indices, turns))
        return (yield from self._encode(turns, row))

    # What is missing, and whether rendering turn by turn would keep it

    def _missing_from_completion(self, conversation: Conversation, first: int, turn: Turn) -> set[Part]:
        messages, checks, last = conversation.messages, self._checks, len(conversation.messages) - 1
        missing = checks.missing(conversation, messages[:first], turn.prompt, as_prompt=True) if first else set()
        is_answer = messages[last]["role"] == "assistant"
        if first < last or not is_answer:
            others = checks.missing(conversation, messages, turn.text)
            missing |= {part for part in others if first <= part.message <= last - is_answer}
        if is_answer:
            names = checks.missing_from_answer(conversation, messages[last], turn.completion)
            missing |= {Part(last, name) for name in names}
        return missing

    def _missing_from_turns(self, conversation: Conversation, indices: list[int], turns: Sequence[Turn]) -> set[Part]:
        if not indices:
            return set()
        messages, checks, trained = conversation.messages, self._checks, set(indices)
        context = checks.missing(conversation, messages[: indices[-1]], turns[len(indices) - 1].prompt, as_prompt=True)
        missing = {part for part in context if part.message not in trained}
        for index, turn in zip(indices, turns, strict=False):
            names = checks.missing_from_answer(conversation, messages[index], turn.completion)
            missing |= {Part(index, name) for name in names}
        return missing

    def _needs_turns(self, conversation: Conversation, missing: set[Part], first: int) -> bool:
        """Return whether turns would keep what one text lacks: a call's stop token, or a part of an earlier message."""
        messages, checks, template = conversation.messages, self._checks, self._template
        has_calls = any("tool_calls" in message for message in messages[first:-1])
        if has_calls and template.call_ending.missing and not template.answer_ending.missing:
            return True
        if not missing or not (answers := assistant_indices(messages, first)):
            return False
        for index, name in missing:
            if index >= first and messages[index]["role"] == "assistant":
                is_inline = name == REASONING and END_THINK in content_text(messages[index])
                if is_inline or name not in checks.dropped_from_answer(conversation, messages[index]):
                    return True
            elif first == 0 and index < answers[-1]:
                from_prompt = checks.dropped(conversation, messages[: answers[-1]], as_prompt=True)
                if Part(index, name) in checks.dropped(conversation, messages) - from_prompt:
                    return True
        return False

    def _turns_with_context(self, conversation: Conversation, first: int) -> tuple[Sequence[Turn], set[Part]]:
        """Return turns that train the other roles' messages from index `first` on too."""
        messages, indices = conversation.messages, assistant_indices(conversation.messages, first)
        conversation.row.report.is_corrected = True
        turns = render_turns(conversation, indices, with_context=True)
        missing = self._missing_from_turns(conversation, indices, turns)
        others = {0: turns[0]._replace(context_length=0)} if first and indices[0] == first else {}
        if ends_unanswered := indices[-1] < len(messages) - 1:
            text = conversation.render(messages)
            others[len(turns)] = Turn(text, text, context_length(conversation, messages, text, False))
            at_end = self._checks.missing(conversation, messages, text)
            missing |= {part for part in at_end if part.message > indices[-1]}
        return LazySequence(len(turns) + ends_unanswered, lambda index: others.get(index) or turns[index]), missing

    # From text to tokens

    def _encode(self, turns: Sequence[Turn], row: Row) -> Task[list[TokenSequence]]:
        """A turn joins the sequence before it if it continues that token for token."""
        self._report_missing_stop(row)
        masked: list[tuple[Ids, np.ndarray]] = []
        known = "", _NO_IDS
        if len(turns) > _MANY_TURNS:  # Each may become a branch, with its own copy of the tokens before it.
            yield Request("", held_chars=len(turns) * len(turns[-1].text) // _MANY_TURNS)
        for turn in turns:
            prompt_ids = yield from self._ids(turn.prompt, known, row)
            ids = yield from self._ids(turn.text, (turn.prompt, prompt_ids), row)
            known = turn.text, ids
            if common_prefix(prompt_ids, ids) < len(prompt_ids) and turn.text.startswith(turn.prompt):
                ids = yield from self._split_after_prompt(turn, prompt_ids, ids, row)
            start, earlier = common_prefix(prompt_ids, ids), np.zeros(0, np.bool_)
            if masked and common_prefix(masked[-1][0], ids) == len(masked[-1][0]):
                earlier = masked.pop()[1]
                start = len(earlier) if turn.context_length else start
            elif turn.context_length:
                before = turn.prompt[: len(turn.prompt) - turn.context_length]
                start = common_prefix((yield from self._ids(before, known, row)), ids)
            mask = np.zeros(len(ids), np.bool_)
            mask[start:] = True
            mask[: len(earlier)] |= earlier
            masked.append((ids, mask))
        return [self._text.sequence(ids, mask, row) for ids, mask in masked]

    def _ids(self, text: str, known: tuple[str, Ids], row: Row) -> Task[Ids]:
        """No token crosses a stop token, so the ids up to the last that `text` shares with a `known` text stay."""
        known_text, known_ids = known
        if not text:
            return _NO_IDS
        for token, stop in self._stop_tokens.items():
            if (cut := known_text.rfind(token, 0, shared_length(known_text, text))) > 0:
                places = np.flatnonzero(known_ids == stop)
                rest = yield from self._text.ids(text[cut:], row)
                if len(places) == known_text.count(token) and rest[0] == stop:
                    return np.concatenate([known_ids[: places[known_text.count(token, 0, cut)]], rest])
        return (yield from self._text.ids(text, row))

    def _split_after_prompt(self, turn: Turn, prompt_ids: Ids, ids: Ids, row: Row) -> Task[Ids]:
        """At inference, no token of the answer can merge with the end of the generation prompt."""
        split = np.concatenate([prompt_ids, (yield from self._text.ids(turn.text[len(turn.prompt) :], row))])
        start, decode = max(common_prefix(prompt_ids, ids) - 1, 0), self._text.tokenizer.decode
        if decode(split[start:].tolist()) != decode(ids[start:].tolist()):  # The tokenizer starts a text with a space.
            return ids
        row.report.is_corrected = True
        return split

    @cached_property
    def _stop_tokens(self) -> dict[str, int]:
        added = self._text.tokenizer.added_tokens_decoder
        return {added[stop].content: stop for stop in self._template.stop_token_ids}

    def _report_missing_stop(self, row: Row) -> None:
        if not self._stop_tokens:
            row.report.warnings.add("the chat template ends an answer with no special token, so nothing stops it")

    # Templates with `{% generation %}` tags

    def _from_tags(self, conversation: Conversation) -> TokenSequence | None:
        """Return the tokens that the tags mark, or None if they lack a part of an answer or its stop token."""
        messages, row = conversation.messages, conversation.row
        if all(is_plain(message) and END_THINK not in message["content"] for message in messages):
            ids, mask = self._tags.mark(conversation)
            report_missing(row, self._checks.dropped(conversation, messages))
        else:
            text = conversation.render(messages)
            missing = self._checks.missing(conversation, messages, text)
            if self._needs_turns(conversation, missing, 0):
                return None
            ids, mask = self._tags.mark(conversation)
            if not self._tags.end_in_stops(ids, mask) or not self._tags.hold_answers(ids, mask, messages, missing):
                return None
            report_missing(row, missing)
        self._report_missing_stop(row)
        return self._text.sequence(ids, mask, row)
