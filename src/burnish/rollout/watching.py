"""What each Watch measures on sampled completions, for the reward functions that ask for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from burnish.distributed import world_group
from burnish.models import CausalLM, TokenBatch
from burnish.rollout.groups import CompletionGroup
from burnish.utils.modules import eval_mode

ReadWatches = Callable[[TokenBatch], dict[str, Tensor]]  # It gives each one's values on the trained tokens.


@torch.no_grad()
def add_watch_column(groups: Sequence[CompletionGroup], model: CausalLM, read: ReadWatches) -> None:
    """Give this rank's groups the column `watch`. Ranks that share a model must share its passes, so all take part."""
    ranks = world_group()
    local = [
        [replace(sequence, columns=None) for sequence in group.sequences(index)]
        for group in groups
        for index in range(len(group.completions))
    ]
    by_rank = ranks.all_gather_object(local)
    completions, means = [sequences for part in by_rank for sequences in part], {}
    with eval_mode(model.runner.model):
        for batch in model.local_micro_batches(completions):
            counts = [sum(sequence.num_loss_tokens for sequence in each) for each in completions[batch.groups]]
            parts = {name: np.split(values.cpu().numpy(), np.cumsum(counts)) for name, values in read(batch).items()}
            for offset, count in enumerate(counts):
                sums = {name: float(each[offset].sum()) for name, each in parts.items()}
                means[batch.groups.start + offset] = {name: total / max(count, 1) for name, total in sums.items()}
    model.runner.sharded.reshard()
    means = {index: values for part in ranks.all_gather_object(means) for index, values in part.items()}
    start = sum(map(len, by_rank[: ranks.rank]))
    for group in groups:
        group.columns["watch"] = [means[start + index] for index in range(len(group.completions))]
        start += len(group.completions)
