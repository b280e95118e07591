"""The one path from prompts to rewarded groups of samples."""

from collections.abc import Sequence
from typing import Any

from burnish.config.online import SamplingConfig
from burnish.core.console import say
from burnish.core.errors import InputError
from burnish.core.method import Round
from burnish.core.process import is_first
from burnish.core.seeds import derive_seed
from burnish.core.tokens import TokenSequence
from burnish.data.prompts import Prompt
from burnish.lm.loading import position_limit
from burnish.lm.model import LanguageModel
from burnish.lm.policy import Policy
from burnish.lm.vision import placeholder_ids
from burnish.lm.vocabulary import end_ids
from burnish.rollout.judging import Group, Judges
from burnish.rollout.remote import RemoteSampler
from burnish.rollout.report import SampleLog, TieWatch, reward_metrics, sample_metrics
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.sampling import Request, Sample, Sampler, Sampling


class Rollouts:
    def __init__(
        self,
        policy: Policy,
        model: LanguageModel,
        args: SamplingConfig,
        state: Any,
        judges: Judges | None,
        rows: Sequence[Prompt],
    ) -> None:
        if not args.use_vllm and (args.vllm_server_base_url or args.vllm_mode == "server"):
            say("Without use_vllm, samples come from the built-in sampler and not from the server.")
        if args.use_vllm and args.server_url is None:
            say("use_vllm with vllm_mode='colocate' samples with the built-in sampler; vLLM is not started.")
        self._args, self._tokenizer, self._judges, self._rows = args, policy.tokenizer, judges, rows
        self.sampling = _sampling(args, policy)
        self.sampler: Sampler = RemoteSampler(policy, model, args, state) if args.server_url else LocalSampler(model)
        self._positions = position_limit(policy.model)
        self._columns = dict.fromkeys(name for prompt in rows for name in prompt.row.values)
        self._log, self._ties = SampleLog(args, state, judges.names if judges else ()), TieWatch(state)

    def collect(
        self, prompts: Sequence[Prompt], round: Round, size: int, attempt: int = 0
    ) -> tuple[list[Group], dict[str, float]]:
        """`size` samples of each prompt with their rewards, and their metrics."""
        purpose = "sample" if round.training else "evaluation sample"
        requests = []
        for row, prompt in enumerate(prompts):
            seeds = [derive_seed(self._args.seed, purpose, round.index, attempt, row, each) for each in range(size)]
            room = self._args.max_completion_length if self._positions is None else self._positions - len(prompt.ids)
            requests.append(
                Request(prompt.ids, seeds, min(self._args.max_completion_length, room), prompt.images, prompt)
            )
        drawn = zip(prompts, self.sampler.sample(requests, self.sampling), strict=True)
        groups = [Group(prompt, samples, [self._decoded(each) for each in samples]) for prompt, samples in drawn]
        metrics = sample_metrics(groups)
        if self._judges is not None:
            columns = self._columns | dict.fromkeys(name for prompt in prompts for name in prompt.row.values)
            metrics = self._judges.score(groups, list(columns)) | metrics
            metrics = reward_metrics(groups, self._judges.names) | metrics
        return groups, metrics

    def replace_ties(self, groups: list[Group], round: Round, attempts: int) -> int:
        """Dynamic sampling: put groups of other prompts, drawn by the seed, in place of the tied ones."""
        replaced = 0
        for attempt in range(1, attempts + 1):
            tied = [index for index, group in enumerate(groups) if group.is_tied]
            if not tied:
                break
            picks = (
                derive_seed(self._args.seed, "spare", round.index, attempt, each) % len(self._rows) for each in tied
            )
            spares, _ = self.collect([self._rows[each] for each in picks], round, len(groups[0].samples), attempt)
            for index, spare in zip(tied, spares, strict=True):
                if not spare.is_tied:
                    groups[index], replaced = spare, replaced + 1
        return replaced

    def report(self, groups: Sequence[Group], round: Round, steps: int = 1, masks_truncated: bool = False) -> None:
        """Tell of the groups that a round trains on."""
        if round.training and self._args.log_completions and is_first():
            self._log.write(groups, steps)
        if round.training and self._judges is not None:
            self._ties.note(groups, steps, masks_truncated)

    def _decoded(self, sample: Sample) -> str:
        return self._tokenizer.decode(sample.ids.tolist(), skip_special_tokens=True)


def sequence_of(prompt: Prompt, sample: Sample) -> TokenSequence:
    return prompt.sequence.followed_by(sample.ids)


def sampled_tokens(groups: Sequence[Group]) -> int:
    return sum(len(group.prompt.ids) + len(sample.ids) for group in groups for sample in group.samples)


def _sampling(args: SamplingConfig, policy: Policy) -> Sampling:
    size = policy.model.get_input_embeddings().weight.shape[0]
    for name in ("suppress_tokens", "eos_token_id"):
        if max(getattr(args, name) or [0]) >= size:
            raise InputError(f"{name} holds {max(getattr(args, name))}, but the model's last token is {size - 1}.")
    if len(set(args.suppress_tokens or ())) == size:
        raise InputError("suppress_tokens leaves no token to sample.")
    placeholders = {each for each in placeholder_ids(policy.model) if each < size}
    return Sampling(
        end_ids=end_ids(policy.model, policy.tokenizer) if args.eos_token_id is None else tuple(args.eos_token_id),
        temperature=args.temperature,
        suppressed=tuple(sorted({*(args.suppress_tokens or ()), *placeholders})),
        top_k=args.top_k or 0,
        top_p=args.top_p,
        min_p=args.min_p or 0.0,
        repetition_penalty=args.repetition_penalty,
    )
