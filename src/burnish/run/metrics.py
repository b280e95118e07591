"""`metrics.jsonl`: one line a logged step, with its training and evaluation metrics together."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.core import storage


class MetricsFile:
    def __init__(self, folder: Path, history: Iterable[dict[str, Any]]) -> None:
        """The file begins again from `history`, so that a resumed run has no step twice."""
        self._path = folder / "metrics.jsonl"
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0
        with storage.writing(str(self._path)):
            self._path.write_bytes(b"")
        for entry in history:
            self.log(entry, entry["step"])

    def log(self, metrics: dict[str, Any], step: int) -> None:
        if self._last.get("step") != step:
            self._last, self._last_start = {"step": step}, self._end
        for name, value in metrics.items():  # JSON has no NaN
            self._last[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        with storage.writing(str(self._path), "Earlier checkpoints are whole."), self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(json.dumps(self._last, default=str).encode() + b"\n")
            self._end = file.truncate()
