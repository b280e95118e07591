"""Recurrent and convolutional layers on packed rows, and in the sampler's engine."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_engine import ENDS, REQUESTS, assert_models_own, drain, ids_of, passes, request, sampler_for

from burnish.models.causal_lm import CausalLM
from burnish.models.hooks import find_hook_point
from burnish.models.recurrence import STRIDE, Recurrence
from burnish.rollout.requests import SamplingParams

import plain
import plain_losses
import steps
import tiny
from packed_rows import packed

HYBRIDS = ["delta", "mamba 2", "hybrid"]
CPU = torch.device("cpu")


def running_hash(rows, states):
    """A mixer whose output depends on every earlier token, and on their order."""
    assert rows.shape[1] > 1 or states is not None
    state, outputs = (states or {}).get("hash", rows.new_zeros(len(rows), 1)), []
    for token in rows.unbind(1):
        outputs.append(state := (31 * state + token + 1) % 1_000_003)
    if states is not None:
        states["hash"] = state
    return torch.stack(outputs, 1)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=8),
    st.sampled_from([None, 2, 3]),
    st.booleans(),
)
def test_every_token_gets_the_state_of_its_own_sequence(lists, stride, keeps_ends):
    batch = packed(sorted(lists))
    output, kept = Recurrence(batch.segments, CPU, stride, keeps_ends).run(running_hash, batch.input_ids[:, None])
    for segment, ids in zip(batch.segments, sorted(lists), strict=True):
        expected = running_hash(torch.tensor(ids)[None, :, None], {})[0]
        assert torch.equal(segment.sequence(output), expected)
        assert not keeps_ends or torch.equal(kept[segment.stop - 1]["hash"][0], expected[-1])


@pytest.mark.parametrize("architecture", [*HYBRIDS, "sinks"])
def test_a_pair_computes_its_long_prompt_once(architecture, tmp_path):
    model, rows = tiny.model(architecture), [{"prompt": tiny.words(200, 0) + ":", "chosen": "bcd", "rejected": "e"}]
    before, seen = plain.copy_of(model), {}
    trainer = steps.make("DPO", model, tmp_path, rows, {})
    copy, reference = steps.drift(model, before)

    def count(module, args):
        seen[module] = seen.get(module, 0) + args[0].shape[:-1].numel() * torch.is_grad_enabled()

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(count)
    plain.assert_same_step(trainer, copy, plain_losses.dpo(copy, reference, rows), tolerance=5e-5)
    assert all(200 < tokens < 207 + STRIDE for tokens in seen.values())


def test_a_kernel_that_drops_its_initial_state_is_not_forked(tmp_path, monkeypatch, caplog):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as source

    kernel = source.torch_chunk_gated_delta_rule
    monkeypatch.setattr(
        source,
        "torch_chunk_gated_delta_rule",
        lambda *args, **options: kernel(*args, **options | {"initial_state": None}),
    )
    plain.assert_same_step(*steps.dpo(tiny.model("delta"), tmp_path, {}))
    assert "repeats shared prefixes in its recurrent layers" in caplog.text


def test_a_hook_inside_a_mixer_gets_the_whole_row():
    runner, batch = CausalLM(tiny.model("delta"), torch.float32).runner, packed([[7] * 40, [7] * 20 + [9] * 3])
    points = [find_hook_point(runner.model, f"layers.0.linear_attn{part}") for part in ("", ".out_proj")]
    torch.testing.assert_close(*(runner.read(batch, [point])[0] for point in points))


def test_the_plan_counts_what_a_mixer_saves_and_no_keys_for_it(tmp_path):
    def needs(**changes):
        trainer = steps.make("GRPO", tiny.model("delta", **changes), tmp_path, tiny.prompt_rows(), {}, reward_funcs=len)
        return trainer.memory_plan.activations.needs

    hybrid, dense = needs(), needs(layer_types=["full_attention"] * 2)
    assert hybrid.saved_bytes > 3 * dense.saved_bytes and 2 * hybrid.cache_bytes == dense.cache_bytes
    assert hybrid.sequence_bytes - dense.sequence_bytes == 2 * 4 * (4 * 8 * 8 + 64 * 4)


@pytest.mark.parametrize(
    ("architecture", "disabled", "adapter"),
    tiny.covering([*tiny.TODAYS, "hybrid"], [[], ["fused_layers"]], [False, True]),
    ids=str,
)
def test_slots_and_a_full_cache_change_no_sample(architecture, disabled, adapter, monkeypatch):
    monkeypatch.setattr("burnish.rollout.transformers_sampler.TransformersSampler.sample", None)
    model, expected = steps.build("sft", architecture, adapter), None
    for slots, cached in ((None, 1 << 16), (2, 1 << 16), (None, 150)):
        groups = sampler_for(model, slots, cached, disabled_fast_paths=disabled).sample(REQUESTS, ENDS)
        assert ids_of(groups) == (expected := expected or ids_of(groups))
        for each, group in zip(REQUESTS, groups, strict=True):
            assert_models_own(model, each.prompt, group[-1])


@pytest.mark.parametrize("slots", [1, 2, None])
def test_the_samples_of_a_prompt_prefill_it_once(slots):
    sampler, requests = sampler_for(tiny.model("hybrid"), slots), [replace(REQUESTS[2], max_tokens=2)]
    with passes(sampler) as sizes:
        sampler.sample(requests, SamplingParams())
    assert sum(sizes) == len(requests[0].prompt) - 1 + 3 * 2


@pytest.mark.parametrize("architecture", tiny.quick([*HYBRIDS, "mamba"], "mamba 2", "mamba"))
@pytest.mark.parametrize("dropped", [0, 3])
def test_a_paused_sequence_keeps_its_state_unless_its_tokens_are_rewritten(architecture, dropped):
    model = tiny.model(architecture)
    sampler, first = sampler_for(model, slots=1), request(range(20, 50), [0, 1], 6)
    with passes(sampler) as sizes, sampler.engine([first], SamplingParams(), go_on=True) as engine:
        sequences = engine.submit(first, pauses=True)
        drain(engine)
        sizes.clear()
        prompts = [[*each.tokens[: len(each.tokens) - dropped], 70, 71, 72] for each in sequences]
        for sequence, prompt in zip(sequences, prompts, strict=True):
            engine.resume(sequence, request(prompt, [sequence.seed], 5))
        drain(engine)
    for sequence, prompt in zip(sequences, prompts, strict=True):
        assert_models_own(model, prompt, sequence.completion)
    goes_on = not dropped and architecture != "mamba"  # Mamba 1's kernel takes no initial state.
    assert sum(sizes) == 2 * ((3 if goes_on else len(prompts[0]) - 1) + 5)
