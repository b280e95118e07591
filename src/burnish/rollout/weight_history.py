"""The earlier weights with which asynchronous GRPO samples."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from burnish.config import AsyncGRPOConfig
from burnish.distributed import TensorShard, to_local
from burnish.models import Policy
from burnish.utils.modules import swap_weights, trainable_parameters

Weights = Mapping[str, Tensor]


class WeightHistory:
    """The trained weights of the last rounds, on the host. Episodes in flight can be sampled again from them."""

    def __init__(self, policy: Policy, args: AsyncGRPOConfig) -> None:
        self._policy, self._args = policy, args
        self.parameters = trainable_parameters(policy.model)
        policy.sharded.reshard()
        shapes = {name: to_local(weight).shape for name, weight in self.parameters.items()}
        self._versions = deque(  # the newest first
            {name: torch.zeros(shape, dtype=policy.dtype, device="cpu") for name, shape in shapes.items()}
            for _ in range(self.length(args))
        )
        self._recorded: int | None = None  # the round before which the newest was taken

    @staticmethod
    def length(args: AsyncGRPOConfig) -> int:
        """Return how many versions of the weights a run keeps."""
        return math.ceil(args.lag / args.sync_rounds) + 1

    def record(self, round: int) -> None:
        """Keep the weights with which a round begins, if the sampler is to get them."""
        if round % self._args.sync_rounds == 0 and round != self._recorded:
            self._policy.sharded.reshard()
            self._versions.rotate()
            self._recorded = round
            for name, weight in self.parameters.items():
                self._versions[0][name].copy_(to_local(weight).detach())

    def for_round(self, round: int, now: int) -> Weights:
        """Return the weights that sample `round`. `now` is the round that is being trained."""
        return self._versions[(now - self._args.sampled_after(round)) // self._args.sync_rounds]

    def shards(self, round: int) -> dict[str, TensorShard]:
        """Return what a run needs to go on with `round`. It records that round's own weights again."""
        versions = self._versions.copy()
        if round == self._recorded:
            versions.rotate(-1)
        needed = math.ceil((self._args.lag - 1) / self._args.sync_rounds) + 1
        return {
            f"sampler_weights/{age}/{name}": TensorShard.of(versions[age][name], weight)
            for age in range(needed)
            for name, weight in self.parameters.items()
        }

    @contextmanager
    def swapped_in(self, weights: Weights) -> Iterator[None]:
        """Give the policy itself older weights inside the block."""
        self._policy.sharded.reshard()
        with swap_weights((p, weights[name].to(to_local(p).device)) for name, p in self.parameters.items()):
            yield
            self._policy.sharded.reshard()
