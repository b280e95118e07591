"""Writing a sharded model as transformers' own files. Ranks take turns, and each holds one file's weights at a time.

The public functions run on all ranks, through `ShardedModel.call_on_all`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from burnish.distributed import RankGroup, TensorShard, world_group
from burnish.distributed.world import all_ranks_see
from burnish.utils import first_line, is_main_process
from burnish.utils.fingerprint import sample_values
from burnish.utils.grouping import group_by_size
from burnish.utils.modules import trainable_parameters

Shards = Mapping[str, TensorShard]
_MIN_FILE_BYTES, _MAX_FILE_BYTES = 1 << 25, 2 * 10**9
_MIN_FILES = 8  # A process holds one file's weights, which should be a small part of the model.


class Entry(NamedTuple):
    """A tensor of the export."""

    key: str
    source: str  # its name in the model
    dtype: torch.dtype | None  # if it is cast
    is_blank: bool = False


class Written(NamedTuple):
    files: dict[str, str]  # by key
    size: int
    error: Exception | None


def sample_weights(model: PreTrainedModel, shards: Shards) -> tuple[dict[str, Tensor], str]:
    """Return `sample_values` of each whole tensor, and the name of a trained weight that is not finite, if any."""
    samples, broken = {}, ""
    trained = trainable_parameters(model)
    for name, shard in shards.items():
        samples[name] = sample_values(shard.full_tensor())
        if not broken and name in trained and not shard.values.isfinite().all():
            broken = name
    return samples, max(world_group().all_gather_object(broken))


def write_weights(
    model: PreTrainedModel, shards: Shards, folder: Path, entries: list[Entry], stem: str, is_alone: bool = False
) -> None:
    """Write `stem`.safetensors, or several such files with an index. Only a "model" gets the layout that it came in.

    If the main process `is_alone`, its weights are whole or on disk.
    """
    ranks = RankGroup() if is_alone else world_group()
    files = _split(entries, shards, max(2 * world_group().size, _MIN_FILES))
    writers = ranks.size if not is_alone and all_ranks_see(folder) else 1
    names = [f"{stem}-{number + 1:05}-of-{len(files):05}" for number in range(len(files))] if len(files) > 1 else [stem]
    written = Written({}, 0, None)
    for first in range(0, len(files), writers):
        state = {}
        for writer, file in enumerate(files[first : first + writers]):
            for key, source, dtype, is_blank in file:
                whole = shards[source].full_tensor()
                if writer == ranks.rank:
                    state[key] = whole.to("cpu", dtype, copy=key != source)
                    if is_blank:
                        state[key].zero_()
                del whole
        if state and written.error is None:
            path = folder / f"{names[first + ranks.rank]}.safetensors"
            written = _write_file(model if stem == "model" else None, state, path, written)
    _finish(ranks.all_gather_object(written), folder / f"{stem}.safetensors.index.json", len(files))


def _write_file(converting: PreTrainedModel | None, state: dict[str, Tensor], path: Path, before: Written) -> Written:
    try:
        state = state if converting is None else revert_weight_conversion(converting, state)
        save_file({key: values.contiguous() for key, values in state.items()}, path, {"format": "pt"})
    except Exception as error:  # The other ranks still need this one's shards.
        return before._replace(error=error if isinstance(error, OSError) else OSError(first_line(error)))
    size = sum(values.nbytes for values in state.values())
    return Written(before.files | dict.fromkeys(state, path.name), before.size + size, None)


def _finish(by_rank: list[Written], index: Path, num_files: int) -> None:
    if not is_main_process():
        return
    for error in filter(None, (each.error for each in by_rank)):
        raise error
    if num_files > 1:
        weight_map = {key: file for each in by_rank for key, file in each.files.items()}
        contents = {"metadata": {"total_size": sum(each.size for each in by_rank)}, "weight_map": weight_map}
        index.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _split(entries: list[Entry], shards: Shards, count: int) -> list[list[Entry]]:
    """A layer stays in one file, since converting it may join its tensors."""

    def size_of(part: Iterable[Entry]) -> int:
        return sum(shards[entry.source].nbytes for entry in part)

    layers = [list(part) for _, part in groupby(entries, key=lambda entry: re.sub(r"(?<=\d)\..*", "", entry.key))]
    limit = min(max(size_of(entries) // count, _MIN_FILE_BYTES), _MAX_FILE_BYTES)
    return [[entry for layer in group for entry in layer] for group in group_by_size(layers, size_of, limit)]
