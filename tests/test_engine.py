"""The sampler's engine: its batches, its cache, its copies of the weights, and its graphs."""

import gc
import re
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import needs_cuda
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from burnish import BurnishError, SFTConfig
from burnish.kernels.paged import PAGE_SIZE
from burnish.models.batch import TokenBudget
from burnish.models.causal_lm import CausalLM
from burnish.rollout import decoder, weights
from burnish.rollout.graphs import GraphedFunction
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.scheduler import Scheduler
from burnish.rollout.sequence import SequenceState
from burnish.utils.modules import override_attributes

import plain
import steps
import tiny

ENDS = SamplingParams(tuple(range(100, 120)))
SYSTEM = list(range(20, 60))


def request(prompt, seeds, tokens=20):
    return SamplingRequest(np.array(prompt, np.int32), seeds, tokens)


REQUESTS = [request([*SYSTEM, *range(70, 71 + 9 * index)], range(3 * index, 3 * index + 3)) for index in range(3)]
REQUESTS.append(request([9], [77]))


def sampler_for(model, slots=None, cached=1 << 16, dtype=torch.float32, **settings):
    args = SFTConfig("unused", **settings)
    return LocalSampler(CausalLM(model, dtype, args, budget=TokenBudget(64, 1024, cached)), slots)


def ids_of(groups):
    return [[completion.ids.tolist() for completion in group] for group in groups]


def assert_models_own(model, prompt, completion, tolerance=1e-4):
    (expected,), _ = plain.logprobs(plain.copy_of(model).cpu(), [([*prompt, *completion.ids], len(prompt))])
    torch.testing.assert_close(torch.from_numpy(completion.logprobs), expected, atol=tolerance, rtol=0)


@contextmanager
def passes(sampler):
    """Yield the number of tokens in each forward pass, after the checks of a first round."""
    sampler.sample(REQUESTS[-1:], ENDS)
    sizes = []
    with sampler._model.runner.embeddings.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1])):
        yield sizes


def drain(engine):
    while not engine.is_idle:
        engine.step()


def test_a_free_slot_goes_to_a_waiting_request_at_once():
    sampler, lengths = sampler_for(tiny.model(), slots=3), [2, 12, 3, 4, 3, 5, 7]
    requests = [request([9], [seed], length) for seed, length in enumerate(lengths)]
    with passes(sampler) as sizes, sampler.engine(requests, SamplingParams()) as engine:
        sequences, ended = [engine.submit(each)[0] for each in requests], []
        while not engine.is_idle:
            ended += map(sequences.index, engine.step())
    assert sizes[:11] == [3] * 11 and sum(sizes) == sum(lengths) and ended[:4] == [0, 2, 3, 4]


@pytest.mark.parametrize("slots", [1, 4, None])
def test_a_shared_prefix_is_computed_and_held_once(slots):
    sampler = sampler_for(tiny.model(), slots)
    requests = [replace(each, max_tokens=2) for each in REQUESTS[:3]]
    with passes(sampler) as sizes, sampler.engine(requests, SamplingParams()) as engine:
        for each in requests:
            engine.submit(each)
        drain(engine)
        pages = engine._scheduler.allocator.highest
    # The system prompt has two full pages. The prompts have 8, 17 and 26 more shared tokens.
    assert sum(sizes) <= 32 + 8 + 17 + 26 + 9 * 2 and pages <= 2 + (1 + 2 + 2) + (slots or 9)


def test_the_cache_follows_the_live_tokens_and_is_freed():
    model, long = tiny.model(), [request([9], range(40), 2000)]
    sampler = sampler_for(model, slots=4)
    with sampler.engine(long, ENDS) as engine:
        engine.submit(*long)
        drain(engine)
        assert len(model.model.layers[0].self_attn.burnish_pages[0]) * PAGE_SIZE < 300
    assert not any(hasattr(module, "burnish_pages") for module in model.modules())
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_a_rounds_copy_of_the_head_is_freed_without_the_garbage_collector(monkeypatch, request):
    copies, packed_head = [], weights.packed_head

    def watched(*arguments):
        copies.append(weakref.ref(project := packed_head(*arguments)))
        return project

    monkeypatch.setattr(weights, "packed_head", watched)
    sampler = sampler_for(tiny.model())
    request.addfinalizer(gc.enable)
    gc.disable()
    sampler.sample(REQUESTS, ENDS)
    assert [copy() for copy in copies] == [None]


@pytest.mark.parametrize("disabled", [[], ["fused_layers"]], ids=["kernels in c", "tiles"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_requests_wait_for_a_full_cache_and_draw_the_same(architecture, disabled):
    model, requests = tiny.model(architecture), [replace(each, max_tokens=50) for each in REQUESTS]
    params = SamplingParams(ENDS.eos_token_ids[:5], repetition_penalty=1.3)
    expected = sampler_for(model).sample(requests, params)
    for slots, cached in ((2, 1 << 16), (None, 1), (None, 200)):
        sampler = sampler_for(model, slots, cached, disabled_fast_paths=disabled)
        groups = sampler.sample(requests, params)
        assert ids_of(groups) == ids_of(expected)
        assert sampler._decoder.kernels.is_native == (not disabled)
        for each, group in zip(requests, groups, strict=True):
            assert_models_own(model, each.prompt, group[-1])


@pytest.mark.parametrize("cached", [1 << 16, 170])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_paused_sequence_goes_on_with_its_cache(architecture, cached):
    model, result = tiny.model(architecture), list(range(200, 221))
    sampler = sampler_for(model, cached=cached)
    with passes(sampler) as sizes, sampler.engine(REQUESTS, ENDS) as engine:
        sequences = [sequence for each in REQUESTS for sequence in engine.submit(each, pauses=True)]
        turns, done = Counter(), []
        while not engine.is_idle:
            for sequence in engine.step():
                done.append((sequence.tokens[: -len(sequence.completion.ids)], sequence.completion))
                turns[sequence] += 1
                if turns[sequence] < 3:
                    engine.resume(sequence, request(sequence.tokens + result[: 21 * (turns[sequence] == 1)], [0]))
                else:
                    engine.release(sequence)
        assert engine._scheduler.allocator.available == engine._scheduler.allocator.capacity
    assert len(done) == 3 * len(sequences)
    for prompt, completion in done:
        assert_models_own(model, prompt, completion)
    new_tokens = sum(len(sequence.tokens) - sequence.shared_tokens - 1 for sequence in sequences)
    assert (sum(sizes) <= new_tokens + 32 + 8 + 17 + 26) == (cached > 170)


def test_a_turn_without_tokens_is_refused():
    with sampler_for(tiny.model()).engine(REQUESTS, ENDS) as engine:
        (sequence,) = engine.submit(request([9], [0], 1), pauses=True)
        drain(engine)
        with pytest.raises(ValueError, match="at least one token"):
            engine.submit(request([9], [1], 0))
        with pytest.raises(ValueError, match="at least one token"):
            engine.resume(sequence, request([*sequence.tokens, 30], [0], 0))
        assert engine.is_idle


def test_a_pause_does_not_change_the_draws():
    sampler, params = sampler_for(tiny.model()), SamplingParams()
    ((whole,),) = sampler.sample([request(SYSTEM, [5], 30)], params)
    with sampler.engine([request(SYSTEM, [5], 30)], params) as engine:
        (sequence,) = engine.submit(request(SYSTEM, [5], 11), pauses=True)
        with pytest.raises(ValueError, match="has ended"):
            engine.resume(sequence, request(SYSTEM, [5], 1))
        drain(engine)
        engine.resume(sequence, replace(request(sequence.tokens, [5], 19), drawn=11))
        drain(engine)
    assert sequence.tokens == SYSTEM + whole.ids.tolist()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), max_size=4), st.integers(1, 40), st.booleans()), min_size=1, max_size=9
    ),
    st.integers(12, 20),
    st.integers(1, 5),
)
def test_every_sequence_finds_its_own_tokens_in_its_pages(jobs, pages, slots):
    """The cache holds each token's whole history in place of its key."""
    scheduler, cache, ended = Scheduler(pages, slots), {}, 0
    for prompt, tokens, pauses in jobs:
        scheduler.add(SequenceState(request([*np.repeat(prompt, 11), 2], [0], tokens), 0, pauses))
    while scheduler.waiting or scheduler.running:
        admitted, running = scheduler.schedule()
        assert running and len({sequence.slot for sequence in running}) == len(running) <= slots
        for sequence, start in [*admitted, *((sequence, sequence.cached_tokens) for sequence in running)]:
            for position, slot in enumerate(sequence.cache_slots(len(sequence.tokens))):
                cache |= {slot: sequence.tokens[: position + 1]} if position >= start else {}
                assert cache[slot] == sequence.tokens[: position + 1] and PAGE_SIZE <= slot < (pages + 1) * PAGE_SIZE
        for sequence in running:
            sequence.cached_tokens += 1
            sequence.record([3 + sequence.slot, 0.0, 0.0], SamplingParams())
            if sequence.completion is not None:
                scheduler.finish(sequence)
                ended += 1
                if sequence.pauses:
                    sequence.pauses = False
                    kept = sequence.tokens[: len(sequence.tokens) * (ended % 3 + 1) // 3]  # A template may rewrite.
                    scheduler.rewind(sequence, len(kept))
                    sequence.begin_turn(request(kept + [1] * 20, [0], 30))
                    scheduler.add(sequence)
    assert ended == len(jobs) + sum(pauses for *_, pauses in jobs) and scheduler.allocator.available == pages


def grpo(model, folder, rows=None, **settings):
    rewards = {"reward_funcs": lambda completion_ids, **_: list(map(sum, completion_ids))}
    settings = {"max_completion_length": 20, "num_generations": 4} | settings
    return steps.make("GRPO", model, folder, rows or tiny.prompt_rows(), settings, **rewards)


def test_a_prompt_that_cannot_fit_is_named_with_its_size(tmp_path):
    rows, model = [*tiny.prompt_rows(3), {"prompt": "b" * 1900}], tiny.model()
    plan = grpo(model, tmp_path, rows[:3]).memory_plan.activations
    budget = plan.budget - plan.free_bytes + 400_000
    with pytest.raises(BurnishError, match=r"longest prompt is in train_dataset, row 4, with 1,900 tokens"):
        grpo(model, tmp_path, rows, memory_budget=budget)
    with pytest.raises(
        BurnishError, match=r"row 4 has 1,900 tokens and may get 20 more, but the sampler's cache holds"
    ):
        grpo(model, tmp_path, rows[:3], memory_budget=budget).evaluate(rows)


def test_without_a_compiler_torch_decodes(no_compiler):
    with no_compiler():
        sampler = sampler_for(tiny.model())
        actual = sampler.sample(REQUESTS, ENDS)
    assert not sampler._decoder.kernels.is_native
    assert ids_of(actual) == ids_of(sampler_for(tiny.model()).sample(REQUESTS, ENDS))


def adapted(architecture="llama", changes=(), **options):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(tiny.model(architecture, **dict(changes)), config)


def matmuls(sampler):
    """Return how many a layer has in a decoding step."""
    sampler.sample(REQUESTS[-1:], ENDS)
    counts = []
    for tokens in (1, 2):
        with torch.profiler.profile() as profile:
            sampler.sample([request([9], [0, 1], tokens)], SamplingParams())
        names = ("aten::mm", "aten::addmm", "mkldnn::_linear_pointwise")
        counts.append(sum(event.name in names for event in profile.events()))
    return (counts[1] - counts[0] - 1) / len(sampler._model.runner.layers)


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 4), ({"use_rslora": True}, 4), ({"lora_bias": True}, 21), ({"use_dora": True}, None)],
    ids=str,
)
def test_projections_are_joined_and_a_plain_adapter_is_folded(options, count, monkeypatch):
    monkeypatch.setattr("burnish.kernels.layers._FEWEST_WEIGHTS", 1)
    model = adapted(changes={"attention_bias": True, "mlp_bias": True}, **options)
    before, sampler = [weight.clone() for weight in model.parameters()], sampler_for(model)
    for each, group in zip(REQUESTS, sampler.sample(REQUESTS, ENDS), strict=True):
        assert_models_own(model, each.prompt, group[0])
    assert count is None or matmuls(sampler) == count
    assert all(map(torch.equal, before, model.parameters()))


def test_an_adapter_that_folding_would_change_stays_apart(monkeypatch, caplog):
    monkeypatch.setattr(weights, "_folded", lambda module: weights._base(module).detach())
    model = adapted()
    sampler = sampler_for(model)
    for _ in range(2):
        assert_models_own(model, REQUESTS[0].prompt, sampler.sample(REQUESTS, ENDS)[0][0])
    assert caplog.text.count("The adapter is not folded into the sampler's weights") == 1


def test_folding_in_bf16_keeps_an_adapter_that_is_below_the_weights_last_bit():
    layer = adapted(changes={"intermediate_size": 2048}).bfloat16().model.model.layers[0].mlp.up_proj
    layer.scaling["default"] = 1e-3
    change, delta = weights._folded(layer).float() - layer.weight, layer.get_delta_weight("default").float()
    assert 0.9 < (change * delta).sum() / delta.square().sum() < 1.1


def test_weights_are_copied_only_within_the_budget(tmp_path):
    model = tiny.model(hidden_size=128, intermediate_size=512)
    roomy = grpo(model, tmp_path)
    plan = roomy.memory_plan.activations
    tight = grpo(model, tmp_path, memory_budget=plan.budget - plan.free_bytes + plan.needs.copied_bytes[0])
    assert [matmuls(trainer._generator.sampler) for trainer in (roomy, tight)] == [4, 7]
    assert roomy.memory_plan.activations.sampler.copied_bytes >= roomy._generator.sampler._decoder.copied_bytes


@pytest.mark.xdist_group("dynamo")
@pytest.mark.parametrize("backend", tiny.quick(["aot_eager", "inductor"], "aot_eager"))
def test_a_compiled_layer_is_one_graph_of_few_operations(backend, monkeypatch):
    monkeypatch.setattr("burnish.kernels.layers._FEWEST_WEIGHTS", 2000)  # Some weights are packed.
    torch.compiler.reset()
    counters.clear()
    model = adapted(changes={"num_hidden_layers": 3})
    sampler = sampler_for(model, torch_compile_backend=backend)
    for requests in (REQUESTS, REQUESTS[:1], [request(range(250), range(9), 40)]):
        assert_models_own(model, requests[0].prompt, sampler.sample(requests, ENDS)[0][0])
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    if backend == "inductor":
        torch.compiler.reset()
        _, (code,) = run_and_get_code(sampler.sample, REQUESTS, ENDS)
        calls = re.findall(
            r"^ +(?:\w+ = )?(?:cpp_fused|extern_kernels\.|torch\.ops\.|aten\.)", code.split("def call")[1], re.M
        )
        assert 8 <= len(calls) <= 16


@pytest.fixture
def card(monkeypatch):
    """A CPU that takes a GPU's path through a decoding step, and the graphs that it captures."""
    if torch.accelerator.is_available() or find_spec("triton") is None:
        pytest.skip("needs Triton's interpreter")
    import graphs

    graphs.simulate(monkeypatch)
    monkeypatch.setattr("burnish.rollout.kernels.has_triton", lambda device: True)
    monkeypatch.setattr("burnish.models.kernel_layers.is_plain", lambda tensor: False)  # No graph records a call of C.
    monkeypatch.setattr(decoder, "_GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(torch, "inference_mode", nullcontext)  # Only a CPU's steps use it.
    monkeypatch.setattr("burnish.rollout.engine._SMALLEST_BUCKET", 2)  # The interpreter's time goes by the programs.


def assert_replays_draw_the_same(sampler, expected, requests, params):
    with sampler.engine(requests, params) as engine:
        sequences = [engine.submit(each, pauses=True) for each in requests]
        drain(engine)
        groups = [[sequence.completion for sequence in group] for group in sequences]
        engine.resume(last := sequences[0][0], request([*last.tokens, 30, 31], [0], 3))
        drain(engine)
        assert engine.graphs.replays > 5 and sampler._decoder.kernels.is_triton
    assert ids_of(groups) == ids_of(expected)
    assert_models_own(sampler._model.runner.model, last.tokens[: -len(last.completion.ids)], last.completion, 1e-3)


@pytest.mark.parametrize(("slots", "cached"), tiny.covering([5, 3], [1 << 16, 112], together=1))
def test_graphs_of_fixed_shapes_draw_what_the_eager_steps_do(slots, cached, request):
    model, params = tiny.model(num_hidden_layers=1, num_key_value_heads=1), replace(ENDS, repetition_penalty=1.2)
    requests = [replace(each, max_tokens=18, seeds=each.seeds[:2]) for each in (REQUESTS[0], *REQUESTS[2:])]
    expected = sampler_for(model).sample(requests, params)
    request.getfixturevalue("card")
    assert_replays_draw_the_same(sampler_for(model, slots, cached), expected, requests, params)


def test_a_step_that_cannot_be_captured_runs_eagerly(card, caplog):
    model = tiny.model(num_hidden_layers=1, num_key_value_heads=1)
    model.model.norm.register_forward_hook(lambda module, args, output: output * (output.sum().item() * 0 + 1))
    ((completion,),) = sampler_for(model).sample([request([9], [0], 5)], SamplingParams())
    assert caplog.text.count("not captured in a CUDA graph") == 1
    assert_models_own(model, [9], completion)


def test_a_failed_capture_leaves_the_stream_as_it_was(card, monkeypatch):
    stream = SimpleNamespace(name="default")

    @contextmanager
    def failing_capture(graph, **options):
        stream.name = "capture"
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "graph", failing_capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream.name)
    monkeypatch.setattr(torch.cuda, "stream", lambda name: override_attributes([stream], name=name))
    function = GraphedFunction(torch.neg, torch.device("cpu"), can_capture=True)
    assert [function([np.array([index])]).item() for index in range(4)] == [0, -1, -2, -3]
    assert not function.can_capture and stream.name == "default"


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("slots", "cached"), [(None, 1 << 16), (3, 1 << 16), (None, 200)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_gpu_replays_graphs_and_draws_what_a_cpu_does(has_adapter, architecture, slots, cached):
    model, params = (adapted if has_adapter else tiny.model)(architecture), replace(ENDS, repetition_penalty=1.2)
    expected = sampler_for(model).sample(REQUESTS, params)
    assert_replays_draw_the_same(sampler_for(model.cuda(), slots, cached), expected, REQUESTS, params)
