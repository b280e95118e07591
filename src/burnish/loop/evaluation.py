"""Metrics on held-out rows, pooled over all of them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from burnish.core.method import Method, Round
from burnish.core.seeds import seed_everything
from burnish.loop.tally import Tally
from burnish.parallel.mesh import Mesh


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    before = [(each, each.training) for each in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for each, was_training in before:
            each.training = was_training


def evaluate(method: Method[Any, Any], rows: Sequence[Any], seed: int, mesh: Mesh) -> dict[str, float]:
    started = time.perf_counter()
    with in_mode(method.module, training=False), torch.no_grad():
        metrics = method.measure(rows) or _mean_terms(method, rows, seed, mesh)
    runtime = time.perf_counter() - started
    return metrics | {"runtime": round(runtime, 4), "samples_per_second": round(len(rows) / runtime, 3)}


def _mean_terms(method: Method[Any, Any], rows: Sequence[Any], seed: int, mesh: Mesh) -> dict[str, float]:
    tally, size = Tally(), method.pace.rows
    for index, start in enumerate(range(0, len(rows), size)):
        part = list(rows[start : start + size])
        seed_everything(seed, "evaluation", index)
        for step in method.prepare(part, Round(index, training=False)):
            tally.add_step(step, weight=len(part))
            for number, batch in enumerate(step.batches):
                terms = method.loss(batch)
                tally.add_terms(terms if number < len(step.batches) - step.fillers else {})
    return method.summarise(tally.over_ranks(mesh).means())
