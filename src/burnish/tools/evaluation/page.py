"""The page of an evaluation: its table, and the rows that got better and worse."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.data.messages import reasoning_field
from burnish.tools.evaluation.results import COLUMNS, Metric, table_rows
from burnish.tools.evaluation.scoring import Record
from burnish.tools.evaluation.statistics import change
from burnish.tools.html import write_page

_MAX_ROWS, _MAX_ANSWERS, _MAX_CHARS = 10, 4, 2000


def write_eval_page(
    path: Path, result: Mapping[str, Any], by_model: Sequence[Sequence[Record]], metrics: Sequence[Metric]
) -> None:
    """Write report.html from eval.json's `result` and each model's records."""
    models, first = result["models"], by_model[0]
    names, comparisons = [model["name"] for model in models], []
    for model, records in zip(models[1:], by_model[1:], strict=True):
        for metric in sorted((each for each in metrics if len(each.path) <= 2), key=lambda each: -len(each.path)):
            summary = model[metric.path[0]][metric.path[1]] if metric.path[1:] else model.get(metric.path[0])
            if difference := (summary or {}).get("difference"):
                rows = _changed_rows(metric, first, records, [names[0], model["name"]])
                title = "/".join(metric.path).replace("preference_", "preference ")
                comparisons.append({"title": title, "model": model["name"], "change": difference, **rows})
    first_rows = [_card(records, names, None) for records in zip(*(each[:_MAX_ROWS] for each in by_model), strict=True)]
    table = {"columns": COLUMNS[: None if models[1:] else 4], "table": table_rows(models)}
    write_page(path, "eval", result=result, comparisons=comparisons, first_rows=first_rows, **table)


def _changed_rows(
    metric: Metric, first: Sequence[Record], records: Sequence[Record], names: Sequence[str]
) -> dict[str, list[dict[str, Any]]]:
    gains = []
    for pair in zip(first, records, strict=True):
        old, new = map(metric.of_row, pair)
        if old is not None and new is not None:
            gains.append((change(old, new) * (-1 if metric.is_loss else 1), pair))
    better = sorted((each for each in gains if each[0] > 0), key=lambda each: -each[0])
    worse = sorted((each for each in gains if each[0] < 0), key=lambda each: each[0])
    sides = {"better": better, "worse": worse}
    return {side: [_card(pair, names, metric) for _, pair in rows[:_MAX_ROWS]] for side, rows in sides.items()}


def _card(records: Sequence[Record], names: Sequence[str], metric: Metric | None) -> dict[str, Any]:
    """Return one row with each model's value and answers."""
    texts = {
        key: _as_text(records[0][key]) for key in ("prompt", "reference", "chosen", "rejected") if key in records[0]
    }
    sides = [
        {
            "name": name,
            "value": metric and metric.of_row(record),
            "answers": [
                {"text": _as_text(answer.get("messages", answer["completion"])), "rewards": answer.get("rewards", {})}
                for answer in record.get("answers", ())[:_MAX_ANSWERS]
            ],
        }
        for name, record in zip(names, records, strict=True)
    ]
    return {"place": Path(records[0]["place"]).name, "texts": texts, "sides": sides}


def _as_text(value: Any) -> str:
    """A long text keeps its two ends, since a question or a result is mostly last."""
    if not isinstance(value, str):
        value = "\n".join(f"{message['role']}: {_message_text(message)}" for message in value)
    return value if len(value) <= _MAX_CHARS else f"{value[: _MAX_CHARS // 2]} […] {value[-_MAX_CHARS // 2 :]}"


def _message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):  # A tool may have returned any list.
        parts = (
            part.get("text", f"[{part['type']}]") if isinstance(part, dict) and "type" in part else part
            for part in content
        )
        content = " ".join(map(str, parts))
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [reasoning_field(message), content, *calls]))
