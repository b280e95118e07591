import numpy as np
import pytest
import torch
import transformers

from burnish.distributed import RankGroup
from burnish.models.batch import TokenBudget
from burnish.models.causal_lm import CausalLM
from burnish.rollout.draw import TokenSampler
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.sampler import LocalSampler

import plain
import steps
import tiny

PROMPTS = [[7, 8, 9, *range(20, 40)], [7, 8, 9, 50], [60]]
MANY_ENDS = tuple(range(100, 130))


def sample(model, sampling, prompts=PROMPTS, size=3, tokens=14, slots=None, budget=None):
    sampler = LocalSampler(CausalLM(model, torch.float32, budget=budget), slots)
    seeds = ([1000 * len(prompt) + index for index in range(size)] for prompt in prompts)
    return sampler.sample(
        [SamplingRequest(np.array(p, np.int32), s, tokens) for p, s in zip(prompts, seeds, strict=True)], sampling
    )


def ids_of(groups):
    return [[completion.ids.tolist() for completion in group] for group in groups]


@pytest.mark.parametrize("penalty", [1.0, 1.7])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mamba"])
def test_greedy_samples_equal_generate(architecture, penalty):
    model = tiny.model(architecture)
    groups = sample(model, SamplingParams(MANY_ENDS[:8], top_k=1, repetition_penalty=penalty), size=1)
    options = {"max_new_tokens": 14, "do_sample": False, "eos_token_id": MANY_ENDS[:8], "repetition_penalty": penalty}
    for prompt, (ids,) in zip(PROMPTS, ids_of(groups), strict=True):
        assert ids == plain.copy_of(model).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("slots", [None, 4])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_log_probs_are_the_models_own_while_rows_finish(architecture, slots):
    model = tiny.model(architecture)
    groups = sample(model, SamplingParams(MANY_ENDS, temperature=0.9), size=5, tokens=20, slots=slots)
    assert len({len(completion.ids) for group in groups for completion in group}) > 4
    for prompt, group in zip(PROMPTS, groups, strict=True):
        expected, _ = plain.logprobs(
            plain.copy_of(model), [(prompt + completion.ids.tolist(), len(prompt)) for completion in group], 0.9
        )
        for completion, logprobs in zip(group, expected, strict=True):
            torch.testing.assert_close(torch.from_numpy(completion.logprobs), logprobs, atol=1e-4, rtol=0)
            assert not set(completion.ids[:-1]) & set(MANY_ENDS)
            assert completion.is_truncated == (completion.ids[-1] not in MANY_ENDS) and (
                not completion.is_truncated or len(completion.ids) == 20
            )


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours():
    model, sampling = tiny.model(), SamplingParams(MANY_ENDS)
    together = ids_of(sample(model, sampling))
    assert together == ids_of(sample(model, sampling, slots=2))
    assert together == ids_of(sample(model, sampling, budget=TokenBudget(1, 1)))
    assert together == ids_of(sample(model, sampling, budget=TokenBudget(99, 99, cached=1)))
    assert together[1][:2] == ids_of(sample(model, sampling, PROMPTS[1:2], size=2))[0]


def test_one_new_token():
    assert [
        len(completion.ids) for group in sample(tiny.model(), SamplingParams(), tokens=1) for completion in group
    ] == [1] * 9


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.5, "top_k": 12}, {"top_p": 0.5}, {"min_p": 0.3}, {"top_k": 30, "top_p": 0.7, "min_p": 0.2}],
    ids=str,
)
def test_tokens_follow_the_distribution_of_transformers_filters(options):
    model, count = tiny.model(), 20_000
    logits = model(torch.tensor(PROMPTS[:1])).logits[:, -1].detach()
    logits[0, banned := int(logits.argmax())] = -torch.inf
    filters = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in options.items():
        logits = getattr(transformers, f"{filters[name]}LogitsWarper")(value)(None, logits)
    expected = logits.softmax(1)[0].numpy() * count
    (group,) = sample(model, SamplingParams(suppressed=(banned,), **options), PROMPTS[:1], count, tokens=1)
    seen = np.bincount([completion.ids[0] for completion in group], minlength=len(expected))
    possible = expected > 0
    assert not seen[~possible].any()
    chi_square, freedom = ((seen - expected)[possible] ** 2 / expected[possible]).sum(), possible.sum() - 1
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(chi_square / 2)) > 1e-3


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_the_checkpoints_own_settings_do_not_apply(architecture):
    model = tiny.model(architecture)
    before = ids_of(sample(model, SamplingParams()))
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0, eos_token_id=before[0][0][2])
    assert ids_of(sample(model, SamplingParams())) == before and model.generation_config.top_k == 2


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_stop_string_ends_a_completion_and_stays_in_it(architecture, tmp_path):
    def run(**settings):
        seen = []
        rewards = {"reward_funcs": lambda completion_ids, **_: seen.extend(completion_ids) or [0.0] * 8}
        settings |= {"max_completion_length": 30, "suppress_tokens": [0, 1, 2, 3, 4, *range(100, 272)]}
        trainer = steps.make("GRPO", tiny.model(architecture), tmp_path, tiny.prompt_rows(), settings, **rewards)
        trainer.train()
        return list(map(tiny.tokenizer().decode, seen)), tiny.logged(trainer, "completions/clipped_ratio")[0]

    whole, _ = run()
    stops = [whole[0][5:8], whole[3][20:22]]
    ends = [min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None) for text in whole]
    texts, clipped = run(generation_kwargs={"stop_strings": stops})
    assert texts == [text[:end] for text, end in zip(whole, ends, strict=True)] and clipped == ends.count(None) / 8


@pytest.mark.parametrize("options", [{}, {"top_p": 0.2}, {"top_p": 0.99}], ids=str)
def test_a_draw_in_blocks_takes_the_quantile_of_the_whole_vocabulary(options):
    torch.manual_seed(0)
    logits, bits = 2 * torch.randn(64, 5003), torch.randint(1 << 24, [64])
    logits[:, 250:800], bits[0] = -1e30, 0
    filtered = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, logits.double())
    sums = filtered.softmax(1).cumsum(1)
    expected = torch.searchsorted(sums, bits[:, None] / 2**24, right=True)
    sampler = TokenSampler(SamplingParams(**options), 64, 5003, logits.device, RankGroup())
    tokens, logprobs, entropies = sampler.draw(logits.clone(), torch.arange(64), bits)
    assert torch.equal(tokens.long(), expected[:, 0])
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, expected)[:, 0])
    torch.testing.assert_close(entropies, torch.distributions.Categorical(logits=logits).entropy())
