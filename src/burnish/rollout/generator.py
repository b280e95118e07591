"""The one path from prompts to rewarded groups of samples."""

from collections.abc import Sequence
from typing import Any

from burnish.config.online import SamplingConfig
from burnish.data.prompts import Prompt
from burnish.data.sequence import TokenSequence
from burnish.models.causal_lm import CausalLM
from burnish.models.loading import position_limit
from burnish.models.policy import Policy
from burnish.models.tokenizer import eos_token_ids
from burnish.models.vision import media_token_ids
from burnish.rollout.metrics import CompletionLogger, TieMonitor, reward_metrics, sample_metrics
from burnish.rollout.rewards import CompletionGroup, RewardFunctions
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.sampling import Completion, Sampler, SamplingParams, SamplingRequest
from burnish.rollout.vllm import VLLMSampler
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round

logger = get_logger(__name__)


class RolloutGenerator:
    def __init__(
        self,
        policy: Policy,
        model: CausalLM,
        args: SamplingConfig,
        state: Any,
        reward_functions: RewardFunctions | None,
        rows: Sequence[Prompt],
    ) -> None:
        if not args.use_vllm and (args.vllm_server_base_url or args.vllm_mode == "server"):
            logger.info("Without use_vllm, samples come from the built-in sampler and not from the server.")
        if args.use_vllm and args.server_url is None:
            logger.info("use_vllm with vllm_mode='colocate' samples with the built-in sampler; vLLM is not started.")
        self._args, self._tokenizer, self._reward_functions, self._rows = args, policy.tokenizer, reward_functions, rows
        self.sampling = _sampling(args, policy)
        self.sampler: Sampler = VLLMSampler(policy, model, args, state) if args.server_url else LocalSampler(model)
        self._positions = position_limit(policy.model)
        self._columns = dict.fromkeys(name for prompt in rows for name in prompt.row.values)
        self._log, self._ties = (
            CompletionLogger(args, state, reward_functions.names if reward_functions else ()),
            TieMonitor(state),
        )

    def generate(
        self, prompts: Sequence[Prompt], round: Round, size: int, attempt: int = 0
    ) -> tuple[list[CompletionGroup], dict[str, float]]:
        """`size` samples of each prompt with their rewards, and their metrics."""
        purpose = "sample" if round.training else "evaluation sample"
        requests = []
        for row, prompt in enumerate(prompts):
            seeds = [derive_seed(self._args.seed, purpose, round.index, attempt, row, each) for each in range(size)]
            room = self._args.max_completion_length if self._positions is None else self._positions - len(prompt.ids)
            requests.append(
                SamplingRequest(prompt.ids, seeds, min(self._args.max_completion_length, room), prompt.images, prompt)
            )
        drawn = zip(prompts, self.sampler.sample(requests, self.sampling), strict=True)
        groups = [
            CompletionGroup(prompt, samples, [self._decoded(each) for each in samples]) for prompt, samples in drawn
        ]
        metrics = sample_metrics(groups)
        if self._reward_functions is not None:
            columns = self._columns | dict.fromkeys(name for prompt in prompts for name in prompt.row.values)
            metrics = self._reward_functions.score(groups, list(columns)) | metrics
            metrics = reward_metrics(groups, self._reward_functions.names) | metrics
        return groups, metrics

    def resample_tied_groups(self, groups: list[CompletionGroup], round: Round, attempts: int) -> int:
        """Dynamic sampling: put groups of other prompts, drawn by the seed, in place of the tied ones."""
        replaced = 0
        for attempt in range(1, attempts + 1):
            tied = [index for index, group in enumerate(groups) if group.is_tied]
            if not tied:
                break
            picks = (
                derive_seed(self._args.seed, "spare", round.index, attempt, each) % len(self._rows) for each in tied
            )
            spares, _ = self.generate([self._rows[each] for each in picks], round, len(groups[0].completions), attempt)
            for index, spare in zip(tied, spares, strict=True):
                if not spare.is_tied:
                    groups[index], replaced = spare, replaced + 1
        return replaced

    def report(
        self, groups: Sequence[CompletionGroup], round: Round, steps: int = 1, masks_truncated: bool = False
    ) -> None:
        """Tell of the groups that a round trains on."""
        if round.training and self._args.log_completions and is_main_process():
            self._log.write(groups, steps)
        if round.training and self._reward_functions is not None:
            self._ties.note(groups, steps, masks_truncated)

    def _decoded(self, sample: Completion) -> str:
        return self._tokenizer.decode(sample.ids.tolist(), skip_special_tokens=True)


def join_completion(prompt: Prompt, sample: Completion) -> TokenSequence:
    return prompt.sequence.with_completion(sample.ids)


def count_tokens(groups: Sequence[CompletionGroup]) -> int:
    return sum(len(group.prompt.ids) + len(sample.ids) for group in groups for sample in group.completions)


def _sampling(args: SamplingConfig, policy: Policy) -> SamplingParams:
    size = policy.model.get_input_embeddings().weight.shape[0]
    for name in ("suppress_tokens", "eos_token_id"):
        if max(getattr(args, name) or [0]) >= size:
            raise InputError(f"{name} holds {max(getattr(args, name))}, but the model's last token is {size - 1}.")
    if len(set(args.suppress_tokens or ())) == size:
        raise InputError("suppress_tokens leaves no token to sample.")
    placeholders = {each for each in media_token_ids(policy.model) if each < size}
    return SamplingParams(
        eos_token_ids=eos_token_ids(policy.model, policy.tokenizer)
        if args.eos_token_id is None
        else tuple(args.eos_token_id),
        temperature=args.temperature,
        suppressed=tuple(sorted({*(args.suppress_tokens or ()), *placeholders})),
        top_k=args.top_k or 0,
        top_p=args.top_p,
        min_p=args.min_p or 0.0,
        repetition_penalty=args.repetition_penalty,
    )
