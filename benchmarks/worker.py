"""A job in a process of its own, with its steps timed there.

A job is anything that can be pickled and called as `job(folder, tick)`. It calls `tick` when training begins and after
each step, and returns facts about the run.
"""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PROFILED_ROWS = 45


class Worker:
    """Starts a job. One that takes turns runs only during them: its start-up, each step, and its end."""

    def __init__(self, job, folder, checkout=ROOT, python=None, takes_turns=False, profiled_step=None, variables=None):
        self.folder, self._has_started = Path(folder), False
        self.folder.mkdir(exist_ok=True)
        self._ticks, writing = os.pipe()
        order = (job, time.time(), writing if takes_turns else None, profiled_step)
        (self.folder / "job").write_bytes(pickle.dumps(order))
        paths = filter(None, [str(checkout / "src"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(paths)}
        environment |= variables or {}
        command = [python or sys.executable, "-u", __file__, self.folder]
        with (self.folder / "log").open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [writing]}
            self._process = subprocess.Popen(command, env=environment, bufsize=0, process_group=0, **streams)
        os.close(writing)

    @property
    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8", errors="replace")

    def take_turn(self):
        """Return whether the process has more to do."""
        if self._has_started:
            with suppress(BrokenPipeError):  # The system may have ended it for its memory while it waited.
                self._process.stdin.write(b".")
        self._has_started = True
        return bool(os.read(self._ticks, 1))

    def result(self, timeout=None):
        """Wait for the job, and end whatever it has started. Return its facts, with a `status`."""
        try:
            status = {"status": "failed", "error": f"The process ended with status {self._process.wait(timeout)}."}
        except subprocess.TimeoutExpired:
            status = {"status": "timed out", "error": f"It was stopped after {timeout:.0f} seconds."}
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process.stdin.close()
            os.close(self._ticks)
        file = self.folder / "result.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else status

    def result_or_exit(self):
        if (result := self.result())["status"] != "passed":
            sys.exit(f"{self.folder.name} failed:\n{self.log[-3000:]}")
        return result


def current_device():
    """The device, found without burnish, which a peer's process should not have to import."""
    import torch

    return torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


def synchronized_time():
    if current_device() != "cpu":
        sys.modules["torch"].accelerator.synchronize()
    return time.perf_counter()


def peak():
    """The most gigabytes of host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _memory():
    """In gigabytes. A card's peak counts the allocator's cache and the CUDA context, as `nvidia-smi` does."""
    if current_device() != "cuda":
        return {"peak": peak()}
    cuda = sys.modules["torch"].cuda
    free, total = cuda.mem_get_info()
    context = total - free - cuda.memory_reserved()
    return {"peak": (cuda.max_memory_reserved() + context) / 1e9, "allocated": cuda.max_memory_allocated() / 1e9}


class _Clock:
    def __init__(self, started, ticks, profiled_step):
        self.times, self.memory, self.profiler = [], {}, None
        self._ticks, self._profiled_step = ticks, profiled_step
        self._resumed = time.perf_counter() - (time.time() - started)

    def __call__(self):
        seconds = synchronized_time() - self._resumed
        if self.profiler is not None:  # Profiling slows a step, so this one is not timed.
            self.profiler.stop()
            return
        print(f"Step {len(self.times)} took {seconds:.3f} s." if self.times else f"Start-up took {seconds:.1f} s.")
        self.times.append(seconds)
        self.memory = _memory()
        if len(self.times) == self._profiled_step:
            self.profiler = sys.modules["torch"].profiler.profile()
            self.profiler.start()
        if self._ticks is not None:
            os.write(self._ticks, b".")
            if not os.read(0, 1):
                sys.exit("The benchmark has ended.")
        self._resumed = time.perf_counter()

    def facts(self):
        if not self.times:
            return {}
        start, first, *steps = self.times
        return {"start": start, "first": first, "steps": steps} | self.memory


def timing_callback(tick, every=1):
    import transformers

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            if state.global_step % every == 0:
                tick()

        on_train_begin = on_step_end

    return Timing()


def _summarize(profiler):
    averages = profiler.key_averages()
    orders = ["self_device_time_total"] * (current_device() != "cpu") + ["self_cpu_time_total"]
    options = {"row_limit": _PROFILED_ROWS, "max_name_column_width": 90}
    return "\n".join(f"By {order}\n{averages.table(sort_by=order, **options)}" for order in orders)


def _failure(error):
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if kind == "InputError" and "budget" in text:
        return {"status": "refused", "error": text}
    is_out_of_memory = kind == "OutOfMemoryError" or "out of memory" in str(error)
    return {"status": "out of memory" if is_out_of_memory else "failed", "error": f"{kind}: {text}"}


def _work(folder):
    job, *timing = pickle.loads((folder / "job").read_bytes())
    clock = _Clock(*timing)
    try:
        result = {"status": "passed"} | job(folder / "out", clock) | clock.facts()
    except Exception as error:
        traceback.print_exc()
        result = _failure(error)
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")
    if clock.profiler is not None and result["status"] == "passed":  # This is slow, so the result is written first.
        (folder / "profile").write_text(_summarize(clock.profiler), encoding="utf-8")


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
