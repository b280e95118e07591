"""Activations stored for later runs: safetensors shards by hook, and one JSON record."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.sae.activations import ActivationSource, Indices
from burnish.utils.errors import InputError, first_line, suggest
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
FORMAT = 1
RECORD = "activations.json"
_SHARD_TOKENS = 1 << 16
_CHUNK_TOKENS = 64  # read together, as the tokens of a context would be


def write_cache(folder: Path, source: ActivationSource, metadata: dict[str, Any]) -> None:
    shards: list[dict[str, Any]] = []
    total = len(source)
    for number, piece in enumerate(source.pieces(_SHARD_TOKENS)):
        found = piece.read(piece.chunks)
        shards.append({"file": f"shard-{number:05}.safetensors", "tokens": len(piece)})
        save_file({hook: values.cpu() for hook, values in found.items()}, folder / shards[-1]["file"])
        logger.info(f"Stored {sum(each['tokens'] for each in shards):,} of {total:,} tokens.")
    record = {"format": FORMAT, "hooks": list(found), "digest": source.digest(), "metadata": metadata, "shards": shards}
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


class CachedActivations(ActivationSource):
    def __init__(self, folder: Path, hooks: list[str] | None) -> None:
        """Without `hooks`, all that the cache has."""
        self._places: list[tuple[Path, slice]] = []
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise ValueError(f"it has format {record['format']}, but this burnish reads up to {FORMAT}.")
            self.hooks: list[str] = hooks or list(record["hooks"])
            self.metadata, self._digest = dict(record["metadata"]), str(record["digest"])
            for hook in set(self.hooks) - set(record["hooks"]):
                raise ValueError(f"it has {', '.join(record['hooks'])}, not {hook}.{suggest(hook, record['hooks'])}")
            for shard in record["shards"]:
                self._add(folder / Path(shard["file"]).name, shard["tokens"])
        except KeyError as error:
            raise InputError(f"Cannot read the activations in {folder}: {RECORD} lacks {error}.") from None
        except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
            raise InputError(f"Cannot read the activations in {folder}: {first_line(error)}") from None
        super().__init__(np.array([part.stop - part.start for _, part in self._places], np.int64))

    def _add(self, file: Path, tokens: int) -> None:
        with safe_open(file, framework="pt") as opened:
            if any(opened.get_slice(hook).get_shape()[0] != tokens for hook in self.hooks):
                raise ValueError(f"{file.name} does not hold {tokens} tokens.")
        starts = range(0, tokens, _CHUNK_TOKENS)
        self._places += [(file, slice(start, min(start + _CHUNK_TOKENS, tokens))) for start in starts]

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        parts = []
        for file, part in (self._places[each] for each in chunks):
            with safe_open(file, framework="pt") as opened:
                parts.append([opened.get_slice(hook)[part].clone() for hook in self.hooks])
        return {hook: torch.cat(each) for hook, each in zip(self.hooks, zip(*parts, strict=True), strict=True)}

    def digest(self) -> str:
        return self._digest
