"""Kill runs with SIGKILL at seeded moments, resume them, and compare their ends with an unbroken run's.

Each attempt is a fork of this process for each rank, so that none pays for importing torch.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from burnish.config.registry import METHODS
from burnish.distributed.mesh import build_mesh
from burnish.training import checkpoint_writer
from burnish.utils import process_info

import ranks
import runs
import tiny

FORK = multiprocessing.get_context("fork")
LAYOUTS = {"fsdp": (2, {"fsdp": True}), "replicated": (2, {}), "alone": (1, {})}  # name: (ranks, settings)
VICTIMS = {1: [(0,)], 2: [(0,), (1,), (0, 1)]}  # by the number of ranks
ASYNC = "async grpo with tools"
KINDS = {name: kind for name, (kind, _, _) in runs.RUNS.items()} | {ASYNC: "AsyncGRPO"}
_SECONDS_AN_ATTEMPT = 600


def every_case():
    """Each method in each of its layouts, as (run, layout). A method that has several runs takes them in turn."""
    cases = []
    for method in (*(spec.name for spec in METHODS.values()), "SAE"):
        names = [name for name, kind in KINDS.items() if kind == method]
        assert names, f"{method} has no run"
        cases += zip(cycle(names), [layout for layout in LAYOUTS if (method, layout) != ("SAE", "fsdp")])
    return cases


class Moment(NamedTuple):
    """A rank dies some function calls after some file operations after a step. No clock is involved."""

    rank: int
    kills_all: bool
    step: int  # 0 is the start of `train`, and one beyond the last step is its end.
    operations: int
    calls: int

    @classmethod
    def draw(cls, generator, victims, step):
        rank, kills_all = generator.choice(victims), len(victims) > 1
        if step % 2 and step < runs.STEPS:  # No save follows, so the kill falls into the next step.
            return cls(rank, kills_all, step, 0, generator.randrange(1, 20_000))
        operations = 1 + generator.randrange(4 if rank else 70)  # The main process writes most of the files.
        return cls(rank, kills_all, step, operations, generator.choice([0, generator.randrange(12)]))


class Killer(transformers.TrainerCallback):
    """Is made before the fork, so that the ranks and their parent share `pids` and `was_saving`."""

    def __init__(self, folder, size, moment):
        self.folder, self.moment, self.is_armed = folder, moment, False
        self.pids, self.was_saving = FORK.RawArray("i", size), FORK.RawValue("b")

    def on_step_end(self, args, state, control, **context):
        self.reach(state.global_step)

    def reach(self, step):
        moment = self.moment
        if self.is_armed or moment is None or step < moment.step or process_info().rank != moment.rank:
            return
        self.is_armed, self.has_begun, operations = True, step > 0, count(1)

        def watch(event, arguments):
            is_file = event.startswith(("open", "os.", "shutil.")) and arguments
            # Names inside a folder that is being removed are relative.
            is_own = is_file and Path(self.folder, str(arguments[0])).is_relative_to(self.folder)
            if is_own and next(operations) == moment.operations:
                self.count_calls()

        sys.addaudithook(watch) if moment.operations else self.count_calls()

    def count_calls(self):
        calls = count(1)
        if not self.moment.calls:
            self.kill()
        sys.setprofile(lambda *event: next(calls) == self.moment.calls and self.kill())

    def kill(self):
        # A partial folder at the start of a run is that of the attempt before.
        self.was_saving.value = self.has_begun and any(self.folder.glob(".checkpoint-*partial"))
        for pid in {*self.pids} - {os.getpid()} if self.moment.kills_all else ():
            os.kill(pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def make(name, folder, callbacks, **settings):
    settings |= {"logging_steps": 3, "save_total_limit": 1}
    if KINDS[name] in ("GRPO", "AsyncGRPO", "RLOO"):
        settings |= {"log_completions": True, "num_completions_to_print": 1}
    if name != ASYNC:
        return runs.make(name, folder, callbacks=callbacks, eval_strategy="steps", eval_steps=5, **settings)
    import test_async  # Its tools take a random time, and episodes of two later rounds are in flight.

    settings |= {"max_steps": runs.STEPS, "save_strategy": "steps", "save_steps": 2, "batch_size": 4, "bf16": True}
    return test_async.make(folder, callbacks, **settings)


def job(name, layout, killer):
    """The same program starts a run and resumes it."""
    trainer = make(name, killer.folder, [killer], **LAYOUTS[layout][1])
    assert name.endswith("saes") or trainer.model_wrapper.mesh.peers.size == LAYOUTS[layout][0]
    killer.reach(0)
    result = trainer.train(resume_from_checkpoint=True)
    killer.reach(runs.STEPS + 1)
    trainer.save_metrics("train", result.metrics)
    trainer.save_model()
    sys.setprofile(None)
    killer.moment = None
    torch.save(runs.weights(trainer), killer.folder.with_name(f"weights-{process_info().rank}.pt"))


def attempt(name, layout, folder, moment=None):
    """Return the ranks that were killed, and whether a checkpoint was being written. The others end by themselves."""
    size = LAYOUTS[layout][0]
    killer, store = Killer(folder / "run", size, moment), folder / "store"
    folder.mkdir(parents=True, exist_ok=True)
    store.unlink(missing_ok=True)

    def on_rank(rank):
        killer.pids[rank] = os.getpid()
        os.environ.update(ranks.environment(rank, size, store) if size > 1 else {})
        build_mesh.cache_clear()  # The parent's mesh has one rank.
        job(name, layout, killer)

    gc.freeze()
    processes = [FORK.Process(target=on_rank, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    codes = [process.join(_SECONDS_AN_ATTEMPT) or process.exitcode for process in processes]
    for process in processes:
        process.kill()
    killed = tuple(rank for rank, code in enumerate(codes) if code == -signal.SIGKILL)
    assert None not in codes and (killed or not any(codes)), f"{name}, {layout}: {codes} in {folder} with {moment}"
    return killed, bool(killer.was_saving.value)


def outcome(folder):
    """Each rank's weights, the log, and the files. A kill can keep an old checkpoint from being removed."""
    run, last = folder / "run", f"checkpoint-{runs.STEPS}"
    names = (path.relative_to(run) for path in run.rglob("*"))
    kept = [name for name in names if name.parts[0] == last or not name.parts[0].startswith("checkpoint-")]
    is_timeless = {
        name: name.suffix == ".safetensors" or name.parent.name in ("completions", "latents") for name in kept
    }
    files = {str(name): is_timeless[name] and (run / name).read_bytes() for name in kept}
    return {path.name: torch.load(path) for path in folder.glob("weights-*.pt")}, runs.metrics(run), files


def assert_same_outcome(folder, unbroken):
    (weights, log, files), (expected_weights, expected_log, expected_files) = outcome(folder), outcome(unbroken)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0, equal_nan=True, msg=f"{folder}: {{}}".format)
    assert weights and log == expected_log, f"{folder} has logged {log}, and not {expected_log}"
    assert files == expected_files, f"{folder} differs in {sorted(dict(files.items() ^ expected_files.items()))}"


def kill_and_resume(name, layout, root, kills, generator):
    """Yield the victims of each kill and whether it fell inside a save. A run that gets away is followed by another."""
    attempt(name, layout, root / "unbroken")
    victims = VICTIMS[LAYOUTS[layout][0]]
    for number in range(20):
        folder, saves = root / f"run-{number}", range(2, runs.STEPS + 1, 2)
        for step in sorted(generator.choices([*range(runs.STEPS + 2), *saves, *saves], k=kills)):
            checkpoint_writer._BACKGROUND_BYTES = generator.choice([0, 1 << 30])
            killed, was_saving = attempt(
                name, layout, folder, Moment.draw(generator, victims[kills % len(victims)], step)
            )
            if not killed:
                break
            for path in [*folder.glob("run/*.json"), *folder.glob("run/[!.]*/*.json")]:
                assert json.loads(path.read_bytes()), path
            kills -= 1
            yield killed, was_saving
        else:
            attempt(name, layout, folder)
        assert_same_outcome(folder, root / "unbroken")
        if not kills:
            return


def main(root, kills, cases=None, seed=0):
    """Spread the kills over the cases, by default over all, and check that they fell where they should."""
    cases, counts, victims, inside_save = cases or every_case(), Counter(), Counter(), Counter()
    for name in dict.fromkeys(name for name, _ in cases):  # This imports what the forks need.
        trainer = make(name, root / "imports" / name, None)
        trainer.add_callback(tiny.At(1, lambda control: setattr(control, "should_training_stop", True)))
        trainer.train()
    for index, (name, layout) in enumerate(cases):
        generator, share = random.Random(f"{seed} {name} {layout}"), len(range(index, kills, len(cases)))
        for killed, was_saving in kill_and_resume(name, layout, root / f"{name}, {layout}", share, generator):
            counts[name, layout] += 1
            victims[layout, killed] += 1
            inside_save[layout] += was_saving
    print(f"{counts.total()} kills. Of which ranks: {dict(victims)}. Inside a save: {dict(inside_save)}.")
    assert counts.total() == kills and counts.keys() == set(cases)
    for layout in {layout for _, layout in cases}:
        of_layout = {killed: number for (where, killed), number in victims.items() if where == layout}
        assert inside_save[layout] >= sum(of_layout.values()) / 3
        assert of_layout.keys() == set(VICTIMS[LAYOUTS[layout][0]])
