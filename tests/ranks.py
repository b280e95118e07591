"""Running functions of a test module in several processes over gloo. The processes stay for the next call."""

import importlib
import pickle
import sys
import traceback
from multiprocessing.connection import Pipe, wait

import forks

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS_A_CALL = 120


def environment(rank, count, store, per_machine=None):
    """What a launcher exports for one rank."""
    per_machine = per_machine or count
    variables = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_RANK": rank % per_machine, "LOCAL_WORLD_SIZE": per_machine}
    variables |= {"BURNISH_STORE": store, "GLOO_SOCKET_IFNAME": LOOPBACK}
    return {name: str(value) for name, value in variables.items()}


class Ranks:
    def __init__(self, count, folder, per_machine=None):
        self._count, self._folder, self._per_machine = count, folder, per_machine
        self._processes, self._pipes, self._starts = [], [], 0

    def call(self, function, *arguments):
        """Each rank's result. If one is left waiting, all are ended, and the next call starts new ones."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        results, traces = {}, {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, 3 if traces else _SECONDS_A_CALL)
                assert ready, "\n".join(traces.values()) or "the ranks hang"
                for pipe in ready:
                    trace, results[pipe] = pipe.recv()
                    traces |= {} if trace is None else {pipe: f"rank {self._pipes.index(pipe)}: {trace}"}
        except BaseException:
            self.close()
            raise
        assert not traces, next(iter(traces.values()))
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        self._starts += 1
        for rank in range(self._count):
            own = environment(rank, self._count, self._folder / f"store-{self._starts}", self._per_machine)
            ours, theirs = Pipe()
            self._processes.append(forks.start(__name__, "serve", theirs, environment=own))
            self._pipes.append(ours)
            theirs.close()


def serve(pipe):
    while True:
        module, name, arguments = pipe.recv()
        try:
            answer = None, getattr(importlib.import_module(module), name)(*arguments)
        except BaseException:
            answer = traceback.format_exc(-7), None
        pipe.send_bytes(pickle.dumps(answer))
