"""`burnish.evaluate`, which scores models on the same rows and writes eval.json, answers.jsonl and report.html."""

import gc
import json
import time
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import TrainerState

from burnish.config.inference import EvalConfig
from burnish.config.settings import as_list, user_path
from burnish.data.evaluation import WITHOUT_LOSS
from burnish.data.formats import RowFormats
from burnish.data.loading import refuse_endless
from burnish.data.readers import make_row
from burnish.data.rows import Row
from burnish.data.sources import as_mixture, describe, open_source
from burnish.models.stored import StoredModel
from burnish.rollout.environments import EMPTY_PROMPT, EnvironmentFactory, Toolbox
from burnish.rollout.reward_models import resolve_reward_funcs
from burnish.rollout.rewards import RewardFunctions, check_reward_weights
from burnish.rollout.tool_calls import Tool
from burnish.tools.evaluation import progress
from burnish.tools.evaluation.page import write_eval_page
from burnish.tools.evaluation.results import FORMAT, list_metrics, summarize_model
from burnish.tools.evaluation.scoring import EvaluatedModel, NumberedRow, Record
from burnish.tools.html import check_output_dir
from burnish.utils import InputError, io, logger, plural
from burnish.utils.fingerprint import fingerprint
from burnish.utils.hardware import find_device, tuned_cpu_allocator
from burnish.utils.seeds import preserve_rng_state

Name = str | PathLike[str]
_OWN_FILES = {"eval.json": '"preference_accuracy"', "answers.jsonl": r'^\W?\{"model": '}
_ENVIRONMENT_ROWS, _SECONDS_BETWEEN_LOGS = 100, 20
_RESUME_SAFE = ("pass_at_k", "pass_threshold", "max_rows", "memory_budget", "tool_threads")


def evaluate(
    models: Name | Sequence[Name], dataset: object, output_dir: Name, *, reward_funcs: object = None,
    tools: Iterable[Tool] | None = None, environment_factory: EnvironmentFactory = None, **settings: Any,
) -> dict[str, Any]:  # fmt: skip
    """Score one or more models, adapters or checkpoints on the same rows, and return what eval.json holds.

    `dataset`, `reward_funcs`, `tools` and `environment_factory` are as for `GRPOTrainer`. `settings` are the flags of
    `burnish eval`, such as `temperature` and `num_generations`.
    """
    args, folder = EvalConfig(**settings), Path(user_path(output_dir, "output_dir"))
    toolbox, sources = Toolbox(tools, environment_factory), as_list(reward_funcs)
    _check_settings(args, len(sources), toolbox)
    check_output_dir(folder, "eval", _OWN_FILES)
    if not (stored := StoredModel.open_all(as_list(models), args.load_options, args.base_model_name_or_path)):
        raise InputError("Name at least one model, checkpoint or adapter.")
    rows, has_rewards = _read_rows(dataset, args, toolbox), bool(sources or toolbox.reward_functions)
    candidates = [EvaluatedModel(each, args, rows, toolbox, has_rewards) for each in stored]
    numbers, state, rewards = _common_rows(candidates), TrainerState(), None
    settings = {name: value for name, value in args.to_dict().items() if value is not None}
    settings |= {"temperature": args.sampling_temperature, "num_generations": args.answers_per_row}
    settings["max_completion_length"] = settings.pop("max_new_tokens", args.max_completion_length)
    code = [*sources, *toolbox.all_tools, *toolbox.factories.values()]
    identity: list[object] = [{name: settings[name] for name in settings if name not in _RESUME_SAFE}]
    identity += map(progress.code_identity, code)

    device = find_device(args.use_cpu)
    with preserve_rng_state(device), tuned_cpu_allocator(device, True), progress.keeping_progress(folder) as parts:
        if has_rewards:
            functions = resolve_reward_funcs(sources, None, candidates[0].policy.setup, meta=False)
            rewards = RewardFunctions(functions + toolbox.reward_functions, args.reward_weights, state)
        by_model = [_records(each, numbers, args, rewards, state, parts, fingerprint(identity)) for each in candidates]
        metrics, entries = list_metrics(args, rewards.names if rewards else []), list[dict[str, Any]]()
        for candidate, records in zip(candidates, by_model, strict=True):
            first = by_model[0] if entries else None
            summary = summarize_model(records, first, metrics, candidate.has_tokens_of(candidates[0]))
            entries.append({"name": candidate.name, **summary})
        names = ", ".join(map(describe, as_mixture(dataset).datasets)) if dataset is not None else "an environment"
        result: dict[str, Any] = {"format": FORMAT, "dataset": names, "rows": len(numbers), "models": entries}
        result |= {"notes": _notes(candidates, entries), "settings": settings}
        _write_files(folder, result, by_model)
        write_eval_page(folder / "report.html", result, by_model, metrics)
    for note in result["notes"]:
        logger.warning(note)
    return result


def _check_settings(args: EvalConfig, functions: int, toolbox: Toolbox) -> None:
    has_rewards = functions or toolbox.reward_functions
    check_reward_weights(args.reward_weights, functions)
    if (args.pass_at_k or args.pass_threshold != 1) and not has_rewards:
        raise InputError("pass@k needs reward_funcs or an environment, to tell which answers pass.")
    if args.pass_threshold != 1 and not args.k_values:
        raise InputError("pass_threshold applies to pass@k, so set pass_at_k or several num_generations.")
    if not args.answers_per_row and (has_rewards or toolbox.all_tools or toolbox.has_environments):
        raise InputError("Rewards, tools and environments need answers, but num_generations is 0.")
    if args.temperature == 0 and args.answers_per_row > 1 and not toolbox.has_environments:
        logger.warning("At a temperature of 0, all answers to a row are the same.")


def _read_rows(dataset: object, args: EvalConfig, toolbox: Toolbox) -> list[NumberedRow]:
    rows: Iterable[Row]
    if dataset is not None:
        mixture, names = as_mixture(dataset), RowFormats(args.columns, args.dataset_text_field, False).names
        if mixture.shares:
            raise InputError("An evaluation takes each row once, so give the datasets without weights.")
        sources = [open_source(part, "dataset", "test", names, args.encoding) for part in mixture.datasets]
        ends = [args.max_rows or source.is_local or not source.is_stream for source in sources]
        rows = chain.from_iterable(
            each.rows if end else refuse_endless(each) for each, end in zip(sources, ends, strict=True)
        )
    elif toolbox.has_environments and not toolbox.is_routed:
        count = args.max_rows or _ENVIRONMENT_ROWS
        rows = (make_row({"prompt": EMPTY_PROMPT}, f"episode {number + 1}") for number in range(count))
    else:
        raise InputError("An evaluation needs a dataset (--dataset_name), or else a single environment.")
    numbered = [NumberedRow.of(row, number) for number, row in enumerate(islice(rows, args.max_rows))]
    if not numbered:
        raise InputError(f"{sources[0].name} has no rows.")
    return numbered


def _common_rows(candidates: Sequence[EvaluatedModel]) -> list[int]:
    for index, candidate in enumerate(candidates):
        if index == 0 or candidate.stats != candidates[0].stats:
            candidate.stats.name = f"dataset, for {candidate.name}" if index else "dataset"
            candidate.stats.report()
    numbers = sorted(set.intersection(*(set(candidate.examples) for candidate in candidates)))
    if not numbers:
        raise InputError("No row can be used by all the models.")
    if any(len(candidate.examples) > len(numbers) for candidate in candidates):
        logger.warning(f"The models drop different rows, so all are scored on the {len(numbers):,} that they share.")
    return numbers


def _records(
    candidate: EvaluatedModel, numbers: Sequence[int], args: EvalConfig, rewards: RewardFunctions | None,
    state: TrainerState, folder: Path, identity: str,
) -> list[Record]:  # fmt: skip
    """Return a record for each row. A part is read again only if its model, its rows and its settings are the same."""
    model_identity, score, logged = progress.model_identity(candidate.policy.stored), None, time.monotonic()
    records: list[Record] = []
    for part in progress.split_rows(numbers, args.answers_per_row):
        key = fingerprint([identity, model_identity, [candidate.examples[number] for number in part]])
        if (done := progress.read_part(path := folder / f"{key}.json")) is None:
            if score is None:
                start = f"Going on after {len(records):,} of" if records else "Scoring"
                logger.info(f"{start} {plural(len(numbers), 'row')} with {candidate.name}.")
                gc.collect()  # The last model's wrappers refer to one another.
                score = candidate.load(rewards, state)
            done = progress.write_part(path, score(part))
        records += done
        if time.monotonic() - logged > _SECONDS_BETWEEN_LOGS and len(records) < len(numbers):
            logger.info(f"{candidate.name}: {len(records):,} of {len(numbers):,} rows.")
            logged = time.monotonic()
    if score is None:
        logger.info(f"{candidate.name} has been scored already.")
    return records


def _notes(candidates: Sequence[EvaluatedModel], entries: Sequence[dict[str, Any]]) -> list[str]:
    notes = []
    for candidate, entry in zip(candidates, entries, strict=True):
        if entry["loss"] and not candidate.has_tokens_of(candidates[0]):
            problem = f"Another vocabulary or chat template gives {candidate.name} other tokens to predict"
            notes.append(f"{problem} than {candidates[0].name}, so its loss per token is not compared.")
        for note, rows in (candidate.stats.notes + candidate.stats.dropped).items():
            if note.startswith(WITHOUT_LOSS):
                notes.append(f"For {candidate.name}, {rows:,} of the rows are {note}.")
        if truncated := entry.get("answers", {}).get("truncated"):
            count = f"{truncated:,} of the {plural(entry['answers']['count'], 'answer')} of {candidate.name}"
            notes.append(f"{count} did not end within max_completion_length, which is also called max_new_tokens.")
    return notes


def _write_files(folder: Path, result: dict[str, Any], by_model: Sequence[Sequence[Record]]) -> None:
    pairs = zip(result["models"], by_model, strict=True)
    answers = ({"model": model["name"]} | record for model, records in pairs for record in records)
    with io.replacing_file(folder / "eval.json") as staged:  # Neither file is replaced before both are written.
        staged.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
        with (
            io.replacing_file(folder / "answers.jsonl") as staged_answers,
            staged_answers.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)
