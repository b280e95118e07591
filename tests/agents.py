"""A random model that calls tools: whole calls are single tokens, and nearly all other tokens are suppressed."""

import json

import torch
from tokenizers import AddedToken

import burnish

import plain
import tiny

_TURNS = (
    "{% if tools %}<start>tools\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<end>\n{% endif %}"
    "{% for message in messages %}<start>{{ message.role }}\nREASONING{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
_THOUGHT = "{%% if message.reasoning_content and %s %%}<think>{{ message.reasoning_content }}</think>{%% endif %%}"
KEEPING = _TURNS.replace("REASONING", _THOUGHT % "true")
FORGETTING = _TURNS.replace("REASONING", _THOUGHT % "loop.last")
THOUGHT, MALFORMED = "<think>hm</think>", '<call>{"name": "add", </call>'


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


# The second is spaced as no template would space it.
CALLS = (call("add", a=1, b=2), call("add", a=30, b=4).replace(", ", ","))


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def tool(function, name="add"):
    """`function` under the name and the schema of `add`."""
    function.__name__, function.__doc__, function.__annotations__ = name, add.__doc__, add.__annotations__
    return function


class Counter:
    """Its start is drawn from the global generator, as in TRL's examples."""

    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, **row):
        import random

        self.row, self.total = row, random.randrange(10)
        return f" from {self.total}"

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total % 7


def tokenizer(template=KEEPING, words=CALLS):
    made = tiny.tokenizer(template)
    made.add_tokens([AddedToken(word, normalized=False) for word in words])
    return made


def rows(count=4):
    return [{"prompt": tiny.chat("say " + tiny.words(3 + 5 * index, index)), "level": index} for index in range(count)]


def reward(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


class Recorder:
    """A reward function that keeps its arguments, one dict for each episode."""

    __name__ = "recorder"

    def __init__(self):
        self.episodes = []

    def __call__(self, **columns):
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        self.episodes += [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        return reward(**columns)

    def messages(self, role):
        return [each for episode in self.episodes for each in episode["completions"] if each["role"] == role]


def settings(folder, made, words, **changes):
    allowed = made.convert_tokens_to_ids(["<end>", "<eos>", "x", *words])
    usual = {"suppress_tokens": sorted(set(range(tiny.VOCABULARY)) - set(allowed)), "temperature": 3.0}
    usual |= {"max_completion_length": 90, "num_generations": 4, "per_device_train_batch_size": 8, "max_steps": 1}
    return tiny.settings(folder, **usual | {"learning_rate": 3e-3, "lr_scheduler_type": "constant"} | changes)


def make(folder, kind="GRPO", template=KEEPING, words=CALLS, model=None, arguments=None, **changes):
    made = tokenizer(template, words)
    args = getattr(burnish, f"{kind}Config")(**settings(folder, made, words, **changes))
    usual = {"reward_funcs": reward, "train_dataset": rows(), "processing_class": made, "tools": [add]}
    return getattr(burnish, f"{kind}Trainer")(model or tiny.model(), args=args, **usual | (arguments or {}))


def spy_on_turns(monkeypatch):
    """Return a dict that gets each episode's turns as (context, completion), with the context that was sampled in."""
    from burnish.rollout.episode import EpisodeState

    turns, end_turn = {}, EpisodeState.end_turn

    def spy(episode, turn, mask=None):
        turns.setdefault(episode._seed, []).append((episode.request.prompt.tolist(), turn))
        return end_turn(episode, turn, mask)

    monkeypatch.setattr(EpisodeState, "end_turn", spy)
    return turns


def plain_distributions(model, turns, args):
    """An episode's log-probs [tokens, vocabulary] and its tokens, each turn computed alone in a row of its own."""
    parts = [plain.distributions(model, [([*context, *turn.ids], len(context))], 1.0)[0][0] for context, turn in turns]
    logits = torch.cat(parts).index_fill(1, torch.tensor(args.suppress_tokens), -1e9) / args.temperature
    return logits.log_softmax(1), torch.tensor([token for _, turn in turns for token in turn.ids.tolist()])


def weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer._weights.masters.items()}
