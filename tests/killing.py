"""Kill runs with SIGKILL at seeded moments, resume them, and compare their ends with an unbroken run's.

Each attempt is a fork of this process, so that none pays for importing torch.
"""

import os
import random
import signal
import sys
import threading
import traceback

import torch

import burnish
from burnish.training import checkpoint_writer

import runs
import tiny

NAMES = ("sft", "grpo", "topk saes")


def attempt(name, folder, moment=None):
    """Whether the run was killed: `moment` is (step, file operations after it, further delay)."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), f"{name} failed to resume"
        return status != 0
    try:
        callbacks = [] if moment is None else [tiny.At(moment[0], lambda control: kill_after(*moment[1:]))]
        trainer = runs.make(name, folder, callbacks=callbacks, save_total_limit=1)
        trainer.train(resume_from_checkpoint=True)
        torch.save(runs.weights(trainer), folder / "end.pt")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_after(operations, delay):
    countdown = iter(range(operations, -1, -1))

    def watch(event, arguments):
        if event.startswith(("open", "os.", "shutil.")) and next(countdown, None) == 0:
            if not delay:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    sys.addaudithook(watch)


def main(root, kills):
    for name in burnish.__all__:
        getattr(burnish, name)
    for name in NAMES:
        runs.make(name, root / name, save_total_limit=1).train()
        attempt(name, root / name)
    generator, counts = random.Random(0), {"kills": 0, "inside a save": 0, "runs": 0}
    while counts["kills"] < kills:
        checkpoint_writer._BACKGROUND_BYTES = counts["runs"] % 2 << 30  # Every other run saves in the background.
        name, folder = NAMES[counts["runs"] % len(NAMES)], root / f"run-{counts['runs']}"
        for step in sorted(
            generator.sample(range(1, runs.STEPS + 1), 2) + generator.sample(range(2, runs.STEPS + 1, 2), 2)
        ):
            counts["kills"] += attempt(name, folder, (step, generator.randrange(70), generator.choice([0, 0, 0.002])))
            counts["inside a save"] += any(folder.glob(".*partial"))
        attempt(name, folder)
        torch.testing.assert_close(torch.load(folder / "end.pt"), torch.load(root / name / "end.pt"), atol=0, rtol=0)
        assert runs.metrics(folder) == runs.metrics(root / name) and not any(folder.glob(".*partial"))
        counts["runs"] += 1
    assert counts["inside a save"] >= kills / 4
