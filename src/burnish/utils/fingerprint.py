"""Short digests that tell whether a resumed run has the data and the weights it began with."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

_NUM_SAMPLED_VALUES = 2048


def values_of(tensor: Tensor) -> Tensor:
    """Return a tensor's values. A weight that has been left on disk is read, and not kept."""
    return getattr(tensor, "read_from_disk", tensor.detach)()


def sample_values(tensor: Tensor) -> Tensor:
    """Return evenly spaced values of a tensor, as a new fp32 vector on the host."""
    if tensor.is_meta:
        return torch.zeros(1)
    flat = values_of(tensor).reshape(-1)
    return flat[:: len(flat) // _NUM_SAMPLED_VALUES | 1].to("cpu", torch.float32, copy=True)


def weights_fingerprint(weights: Iterable[Tensor]) -> str:
    """Return a digest that is the same for fp32 weights and for those weights rounded to bf16."""
    return fingerprint([sample_values(weight).bfloat16().float().numpy() for weight in weights])


def fingerprint(value: object) -> str:
    """Return a digest of arrays, plain values, and dataclasses and containers of them. Checkpoints store it."""
    digest = blake2b(digest_size=8)

    def add(part: object) -> None:
        if isinstance(part, np.ndarray):
            digest.update(b"%d:" % part.size + part.tobytes())
        elif is_dataclass(part):  # A field marked "if_any" counts only when it is not empty.
            hashed = [(field, getattr(part, field.name)) for field in fields(part) if field.hash is not False]
            add([content for field, content in hashed if "if_any" not in field.metadata or content])
        elif isinstance(part, Mapping):
            add(sorted(part.items(), key=lambda item: str(item[0])))
        elif isinstance(part, Sequence) and not isinstance(part, str | bytes):
            digest.update(b"%d[" % len(part))
            for item in part:
                add(item)
        else:
            digest.update(json.dumps(part, default=lambda other: type(other).__name__).encode())

    add(value)
    return digest.hexdigest()
