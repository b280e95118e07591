"""Short digests that tell whether a resumed run has the data and the weights it began with."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLE = 2048


def sample_values(tensor: Tensor) -> Tensor:
    """Evenly spread values, as a new fp32 tensor on the host."""
    if tensor.is_meta:
        return torch.zeros(1)
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1].to("cpu", torch.float32, copy=True)


def weights_fingerprint(weights: Iterable[Tensor]) -> str:
    """The same for weights in fp32 and for those weights rounded to bf16."""
    return fingerprint([sample_values(each).bfloat16().float().numpy() for each in weights])


def fingerprint(value: Any) -> str:
    """Of arrays, plain values, and dataclasses and containers of them."""
    digest = blake2b(digest_size=8)

    def add(part: Any) -> None:
        if isinstance(part, np.ndarray):
            digest.update(b"%d:" % part.size + part.tobytes())
        elif is_dataclass(part):
            own = (each for each in fields(part) if each.hash is not False)
            add([getattr(part, each.name) for each in own if "if_any" not in each.metadata or getattr(part, each.name)])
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
