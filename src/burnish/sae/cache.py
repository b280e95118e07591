"""Activations on disk, as `burnish cache-activations` writes them."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.sae.activations import ActivationSource, Indices
from burnish.sae.files import JsonObject
from burnish.utils import InputError, first_line, logger, suggest
from burnish.utils.text import check_format, read_json_file

FORMAT = 1
_MANIFEST = "activations.json"
_MAX_MANIFEST_MEGABYTES = 100
_SHARD_TOKENS = 1 << 16
_CHUNK_TOKENS = 64  # These tokens are read together, as those of a context would be.


def write_cache(folder: Path, source: ActivationSource, metadata: JsonObject) -> None:
    """Write all of a source's activations to `folder`."""
    shards: list[JsonObject] = []
    total = len(source)
    for number, piece in enumerate(source.pieces(_SHARD_TOKENS)):
        activations = piece.read(piece.chunks)
        shards.append({"file": f"shard-{number:05}.safetensors", "tokens": len(piece)})
        save_file({hook: values.cpu() for hook, values in activations.items()}, folder / shards[-1]["file"])
        logger.info(f"Stored {sum(shard['tokens'] for shard in shards):,} of {total:,} tokens.")
    manifest = {"format": FORMAT, "hooks": list(activations), "digest": source.digest(), "metadata": metadata}
    (folder / _MANIFEST).write_text(json.dumps(manifest | {"shards": shards}, indent=2) + "\n", encoding="utf-8")


class CachedActivations(ActivationSource):
    """Activations that are read from a folder that `write_cache` has written."""

    def __init__(self, folder: Path, hooks: list[str] | None) -> None:
        """Open the cache in `folder` for `hooks`, or by default for all hooks that it has."""
        self._locations: list[tuple[Path, slice]] = []
        manifest = read_json_file(folder / _MANIFEST, _MAX_MANIFEST_MEGABYTES)
        check_format(manifest.get("format"), FORMAT, folder / _MANIFEST)
        try:
            self.hooks: list[str] = hooks or list(manifest["hooks"])
            self.metadata, self._digest = dict(manifest["metadata"]), str(manifest["digest"])
            stored = manifest["hooks"]
            if missing := set(self.hooks) - set(stored):
                raise ValueError(f"it has {', '.join(stored)}, not {min(missing)}.{suggest(min(missing), stored)}")
            widths = {
                self._add_shard(folder / Path(shard["file"]).name, shard["tokens"]) for shard in manifest["shards"]
            }
            if not self.hooks or not self._locations:
                raise ValueError("it holds none.")
            if len(widths) > 1:
                raise ValueError("its shards differ in width, so they are not of one cache.")
        except KeyError as error:
            raise InputError(f"Cannot read the activations in {folder}: {_MANIFEST} lacks {error}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read the activations in {folder}: {first_line(error)}") from None
        super().__init__(np.array([rows.stop - rows.start for _, rows in self._locations], np.int64))

    def _add_shard(self, file: Path, tokens: int) -> tuple[int, ...]:
        """Add a shard's chunks, and return its width for each hook."""
        try:
            with safe_open(file, framework="pt") as shard:
                shapes = [shard.get_slice(hook).get_shape() for hook in self.hooks]
        except SafetensorError as error:
            raise ValueError(f"{file.name} is damaged or cut short ({error}).") from None
        if any(len(shape) != 2 or shape[0] != tokens or not shape[1] for shape in shapes):
            raise ValueError(f"{file.name} does not hold {tokens!r} tokens as [tokens, width].")
        starts = range(0, tokens, _CHUNK_TOKENS)
        self._locations += [(file, slice(start, min(start + _CHUNK_TOKENS, tokens))) for start in starts]
        return tuple(width for _, width in shapes)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {hook: [] for hook in self.hooks}
        for file, rows in (self._locations[chunk] for chunk in chunks):
            with safe_open(file, framework="pt") as shard:
                for hook, tensors in parts.items():
                    tensors.append(shard.get_slice(hook)[rows].clone())
        return {hook: torch.cat(tensors) for hook, tensors in parts.items()}

    def digest(self) -> str:
        return self._digest
