"""The tasks of reasoning-gym and the games of TextArena as environments."""

import random
import re
from typing import Any

from burnish.data.messages import Text
from burnish.rollout.environments import GROUP_SEED
from burnish.utils import InputError, first_line, require_package, suggest
from burnish.utils.own_random import own_random


def group_seed() -> int:
    """Return, inside `reset`, a seed that a prompt's episodes share and that no other prompt or round has.

    GRPO compares the episodes of a prompt with each other, which tells most if they all get the same task.
    """
    return GROUP_SEED.get(random.getrandbits(31))


class ReasoningGym:
    """Poses one of reasoning-gym's tasks, and scores the last message. `config` has the task's own settings.

    A row's `seed` column picks the question. Without one, every prompt of every round gets a new question.
    """

    def __init__(self, task: str, **config: object) -> None:
        self._gym = require_package("reasoning_gym", "ReasoningGym", "reasoning-gym")
        self._task, self._config = task, config
        if task not in self._gym.factory.DATASETS:
            raise InputError(f"reasoning-gym has no task {task!r}.{suggest(task, self._gym.factory.DATASETS)}")
        try:
            self.reset(seed=0)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"reasoning-gym's {task} refuses its settings: {first_line(error)}") from None

    def reset(self, seed: int | None = None, **columns: object) -> str:
        """Draw a question, and return it with the instruction on how to answer."""
        seed = group_seed() if seed is None else int(seed)
        self._dataset = self._gym.create_dataset(self._task, size=1, seed=seed, **self._config)
        self.entry = self._dataset[0]
        return f"{self.entry['question']}\n\nPut your final answer between <answer> and </answer>."

    def get_reward(self, completion: Text) -> float:
        """Return the task's score of the text in the last answer tags, or of the whole message if it has none."""
        text = completion if isinstance(completion, str) else str(completion[-1]["content"])
        answer = (re.findall("<answer>(.*?)</answer>", text, re.DOTALL) or [text])[-1]
        try:
            return float(self._dataset.score_answer(answer.strip(), self.entry))
        except Exception:  # Some tasks' scorers raise for an answer that does not have the form they expect.
            return 0.0


class TextArena:
    """One of TextArena's games for one player, whose moves are calls of the tool `play`.

    A row's `seed` column picks the game's start. The reward is the game's own, or 0 if the model stops before its end.
    """

    def __init__(self, game: str, **config: object) -> None:
        self._arena, self._game, self._config = require_package("textarena", "TextArena"), game, config
        if game not in (known := self._arena.envs.registration.ENV_REGISTRY):
            raise InputError(f"TextArena has no game {game!r}.{suggest(game, known)}")
        try:
            self.reset(seed=0)
        except Exception as error:  # Each game has its own needs, such as word lists or a second player.
            raise InputError(f"TextArena's {game} does not start with one player: {first_line(error)}") from error

    def reset(self, seed: int | None = None, **columns: object) -> str:
        """Start a new game, and return its rules and its first position."""
        seed = group_seed() if seed is None else int(seed)
        self._random, self.is_over = random.Random(seed), False  # The games draw from the module `random`.
        with own_random(self._random):
            self._env = self._arena.make(self._game, **self._config)
            self._env.reset(num_players=1, seed=seed)
        return f"{self._new_observations()}\n\nMake each move by calling the tool play."

    def play(self, move: str) -> str:
        """Make a move in the game.

        Args:
            move: The move, written as the rules say.
        """
        if self.is_over:
            raise ValueError("The game is over.")
        with own_random(self._random):
            self.is_over, _ = self._env.step(action=str(move))
        return f"{self._new_observations()}\nThe game is over.".lstrip() if self.is_over else self._new_observations()

    def get_reward(self) -> float:
        """Return the game's reward, or 0 if it is not over."""
        return float((self._env.close()[0] or {}).get(0) or 0) if self.is_over else 0.0

    def _new_observations(self) -> str:
        """TextArena's own wrappers repeat the whole game in each observation, which the context already has."""
        observations: list[Any] = self._env.state.get_current_player_observation()
        return "\n".join(str(message) for sender, message, _ in observations if sender != 0)
