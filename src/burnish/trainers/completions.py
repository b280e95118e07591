"""`LogCompletionsCallback`, which shows what the model answers to the evaluation prompts as it trains."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState

from burnish.data.messages import Text, get_text
from burnish.data.preference import prompt_and_answers
from burnish.data.readers import make_row
from burnish.data.rows import BadRowError
from burnish.data.tokenization import tokenizer_of
from burnish.rollout.logs import write_completions
from burnish.utils import InputError, require_package
from burnish.utils.modules import eval_mode
from burnish.utils.seeds import preserve_rng_state, seed_everything

_COLUMNS = ["step", "prompt", "completion"]


class LogCompletionsCallback(TrainerCallback):
    """Completes the first `num_prompts` evaluation prompts every `freq` steps, by default every `eval_steps`.

    The rows go to `table`, to `completions/` in `output_dir`, and to wandb, trackio or Comet if the run reports there.
    """

    def __init__(
        self, trainer: Any, generation_config: GenerationConfig | None = None, num_prompts: int | None = None,
        freq: int | None = None,
    ) -> None:  # fmt: skip
        rows = getattr(trainer.eval_dataset, "given_rows", trainer.eval_dataset)
        if not hasattr(rows, "features") and not (isinstance(rows, list | tuple) and isinstance(rows[0], Mapping)):
            raise InputError("LogCompletionsCallback needs a trainer whose eval_dataset is one Dataset or list.")
        for name, value in (("num_prompts", num_prompts), ("freq", freq)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
        self.trainer, self.generation_config, self.freq = trainer, generation_config, freq
        self.table: list[tuple[str, str, str]] = []
        self._prompts = [_prompt(values, number) for number, values in enumerate(islice(rows, num_prompts), start=1)]

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        step, runner = state.global_step, getattr(getattr(self.trainer, "model_wrapper", None), "runner", None)
        is_sharded = runner is not None and runner.sharded.is_sharded  # Then all ranks generate the same tokens.
        if step % (self.freq or state.eval_steps) or not (state.is_world_process_zero or is_sharded):
            return
        model, tokenizer = kwargs["model"], tokenizer_of(kwargs["processing_class"])
        with preserve_rng_state(args.device), eval_mode(model), torch.no_grad():
            seed_everything(args.seed, "completions", step, device=args.device)
            with runner.unpacked_forward(0) if runner else nullcontext():
                rows = [(str(step), *texts) for texts in self._complete(model, tokenizer, args)]
        if runner is not None:
            runner.sharded.reshard()
        if state.is_world_process_zero:
            self.table += rows
            self._report(rows, step, args)

    def _complete(self, model: Any, tokenizer: PreTrainedTokenizerBase, args: Any) -> Iterator[tuple[str, str]]:
        options = {"tokenize": False, "add_generation_prompt": True}
        options |= getattr(args, "chat_template_kwargs", None) or {}
        size, pad_id = args.per_device_eval_batch_size, tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        for start in range(0, len(self._prompts), size):
            texts: list[str] = []
            rows = []
            for prompt in self._prompts[start : start + size]:
                texts.append(prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, **options))
                rows.append(tokenizer(texts[-1], add_special_tokens=isinstance(prompt, str))["input_ids"])
            width = max(map(len, rows))
            ids = torch.tensor([[pad_id] * (width - len(row)) + row for row in rows], device=args.device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=args.device)
            inputs = {"input_ids": ids, "attention_mask": mask, "generation_config": self.generation_config}
            output = model.generate(**inputs, synced_gpus=False)
            completions = tokenizer.batch_decode(output[:, width:], skip_special_tokens=True)
            yield from ((texts[at * len(texts) // len(completions)], text) for at, text in enumerate(completions))

    def _report(self, rows: Sequence[tuple[str, str, str]], step: int, args: Any) -> None:
        records = [{"step": step, "prompt": prompt, "completion": completion} for _, prompt, completion in rows]
        write_completions(Path(args.output_dir), f"eval-step-{step:06}", records)
        trackers = sys.modules if "all" in args.report_to else args.report_to  # The run has imported those it found.
        for name in {"wandb", "trackio", "comet_ml"}.intersection(trackers):
            package, table = require_package(name, f"report_to={name!r}"), list(map(list, self.table))
            if name == "comet_ml":
                package.get_running_experiment().log_table("completions.csv", table, headers=_COLUMNS)
            else:
                package.log({"completions": package.Table(columns=_COLUMNS, data=table)})


def _prompt(values: object, number: int) -> Text:
    row = make_row(values, f"eval_dataset, row {number}")
    try:
        return get_text(row, "prompt") if "prompt" in row or "chosen" not in row else prompt_and_answers(row)[0]
    except BadRowError as reason:
        raise row.error(f"LogCompletionsCallback finds no prompt: {reason}") from None
