"""Every layout gives the one-process gradient, and a checkpoint moves between layouts."""

import os
import signal
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel
from test_experts import passes_without_gradients
from test_online import assert_each_row_has_its_teacher
from test_prompt_learning import adapted
from test_sync import assert_third_step_is_plain
from test_unprepared import SKIP, collate

import burnish
from burnish.data.sequence import TokenSequence
from burnish.distributed.world import init_distributed
from burnish.models.batch import split_across_ranks
from burnish.utils.imports import torch_version
from burnish.utils.process import process_info

import forks
import intervened
import plain
import runs
import seeing
import steps
import tiny
from ranks import Ranks
from stand_in import FaultyVLLM
from test_vllm import trainer_on

pytestmark = forks.same_server
FSDP = {"fsdp": True}
LAYOUTS = {
    "replicated": {},
    "fsdp": FSDP,
    "fsdp, offloaded": FSDP | {"fsdp_cpu_offload": True},
    "fsdp, as zero2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "tensor": {"tp_size": 2},
    "context": {"cp_size": 2},
    "fsdp and context": FSDP | {"cp_size": 2},
}
MIXED = {
    "fsdp and tensor": FSDP | {"tp_size": 2},
    "hybrid and context": {"fsdp": "hybrid_shard", "cp_size": 2},
    "tensor and context": {"tp_size": 2, "cp_size": 2},
}
needs_fsdp = pytest.mark.xfail(torch_version() < (2, 7), reason="torch 2.6's FSDP2 fails on a CPU", strict=True)


def cases(*rows, slow=False):
    """Mark the rows, which are values, tuples or parameters, where any of their values asks for FSDP."""
    params = [row if hasattr(row, "marks") else pytest.param(*row if isinstance(row, tuple) else [row]) for row in rows]
    marked = []
    for values, marks, _ in params:
        uses_fsdp = any(word in str(values) for word in ("fsdp", "hybrid and"))
        marked.append(pytest.param(*values, marks=[*marks, *[pytest.mark.slow] * slow, *[needs_fsdp] * uses_fsdp]))
    return marked


def pool(count, per_machine=None):
    @pytest.fixture(scope="module")
    def ranks(tmp_path_factory):
        ranks = Ranks(count, tmp_path_factory.mktemp("ranks"), per_machine)
        yield ranks
        ranks.close()

    return ranks


two, four = pool(2), pool(4, per_machine=2)


def shard_a_layer():
    from torch.distributed.fsdp import fully_shard

    init_distributed(torch.device("cpu"), 60)
    layer = fully_shard(torch.nn.Linear(4, 4), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    layer(torch.ones(4)).sum().backward()


@needs_fsdp
def test_torch_itself_can_shard_on_a_cpu(two):
    two.call(shard_a_layer)


def one_step(method, architecture, adapter, switch, folder, tolerance=2e-5):
    switch = {"batch_size": 8, "micro_batch_tokens": 90} | switch
    plain.assert_same_step(
        *steps.METHODS[method](steps.build(method, architecture, adapter), folder, switch), tolerance
    )


@pytest.mark.parametrize(("method", "layout"), cases(*tiny.covering(["sft", "dpo", "grpo"], LAYOUTS)))
def test_each_layout_gives_the_plain_gradient(method, layout, two, tmp_path):
    two.call(one_step, method, "llama", False, LAYOUTS[layout], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "layout"), cases(*product(["sft", "dpo", "grpo"], MIXED)))
def test_mixed_layouts_give_the_plain_gradient(method, layout, four, tmp_path):
    four.call(one_step, method, "qwen3" if method == "dpo" else "llama", False, MIXED[layout], tmp_path)


@pytest.mark.parametrize(("method", "layout"), cases(*tiny.covering(["sft", "dpo"], ["fsdp", "tensor", "context"])))
def test_interventions_do_not_depend_on_the_layout(method, layout, two, tmp_path):
    switch = {"batch_size": 8, "micro_batch_tokens": 90} | LAYOUTS[layout]
    two.call(intervened.one_step_on_a_rank, method, False, switch, tmp_path)


@pytest.mark.parametrize("layout", cases(*tiny.quick(["replicated", "fsdp", "tensor", "context"], "fsdp")))
def test_a_watch_feeds_the_rewards_of_every_rank(layout, two, tmp_path):
    two.call(intervened.rewards_by_watching, LAYOUTS[layout], tmp_path)


def one_noisy_and_smoothed_step(switch, folder):
    switch = {"batch_size": 8, "micro_batch_tokens": 90, "neftune_noise_alpha": 5} | switch
    with plain.neftune(5):
        step = steps.sft(tiny.model(), folder, switch, label_smoothing_factor=0.2)
    plain.assert_same_step(*step)


@pytest.mark.parametrize("layout", cases("replicated", "fsdp", "tensor", "context", slow=True))
def test_neftune_and_label_smoothing_do_not_depend_on_the_layout(layout, two, tmp_path):
    two.call(one_noisy_and_smoothed_step, LAYOUTS[layout], tmp_path)


def coupled_step(method, options, switch, folder):
    plain.assert_same_step(*steps.METHODS[method](tiny.model(), folder, {"batch_size": 8} | switch, **options))


COUPLED = [("grpo", {"top_entropy_quantile": 0.3, "entropy_coef": 0.3})]
COUPLED += [("dpo", {"loss_type": ["aot", "aot_unpaired"]}), ("dpo", {"loss_type": "sft", "use_weighting": True})]


@pytest.mark.parametrize(
    ("variant", "layout", "padded"),
    cases(*product(COUPLED, ["replicated", "fsdp"], [False, True]), *product(COUPLED, ["context"], [False]), slow=True),
    ids=str,
)
def test_terms_of_the_whole_step_span_the_ranks(variant, layout, padded, two, tmp_path):
    switch = {"micro_batch_tokens": 90, "padded": padded, "per_device_train_batch_size": 3}
    two.call(coupled_step, *variant, LAYOUTS[layout] | switch, tmp_path)


@pytest.mark.parametrize(
    ("layout", "is_given"), cases(*product(["fsdp", "fsdp, as zero2", "tensor"], [False, True]), slow=True)
)
def test_a_sharded_reference_is_synced(layout, is_given, two, tmp_path):
    two.call(assert_third_step_is_plain, tmp_path, LAYOUTS[layout] | {"batch_size": 8}, is_given)


def resumes_to_the_same_bits(name, switch, folder):
    unbroken = runs.make(name, folder / "unbroken", **switch)
    unbroken.train()
    resumed = runs.make(name, folder / "resumed", **switch)
    resumed.train(folder / "unbroken" / "checkpoint-4")
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0, equal_nan=True)


@needs_fsdp
@pytest.mark.slow
def test_a_sharded_synced_reference_resumes_exactly(two, tmp_path):
    two.call(resumes_to_the_same_bits, "dpo with a synced reference", FSDP, tmp_path)


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "dpo with a synced reference"])
def test_zero2_resumes_exactly(name, two, tmp_path):
    two.call(resumes_to_the_same_bits, name, LAYOUTS["fsdp, as zero2"], tmp_path)


@pytest.mark.parametrize(
    ("layout", "padded"), cases(("fsdp", False), ("fsdp", True), ("context", False), ("replicated", False), slow=True)
)
def test_ranks_may_need_different_teachers(layout, padded, two, tmp_path):
    switch = LAYOUTS[layout] | {"padded": padded, "per_device_train_batch_size": 3}
    two.call(assert_each_row_has_its_teacher, tmp_path, switch)


def one_unprepared_step(switch, folder):
    model, rows = tiny.model(), tiny.completion_rows()
    copy, switch = plain.copy_of(model), SKIP | switch | {"batch_size": 8, "per_device_train_batch_size": 3}
    trainer = steps.make("SFT", model, folder, rows, switch, data_collator=collate)
    plain.assert_same_step(trainer, copy, plain.sft_loss(copy, rows))


@pytest.mark.parametrize("layout", cases("replicated", "fsdp", slow=True))
def test_ranks_share_the_rows_of_a_collator_that_prepares_them(layout, two, tmp_path):
    two.call(one_unprepared_step, LAYOUTS[layout], tmp_path)


def one_step_with_a_prefix(folder):
    plain.assert_same_step(*steps.dpo(adapted("dpo", "llama", "prefix"), folder, {"batch_size": 8}))


@pytest.mark.slow
def test_replicas_train_virtual_tokens(two, tmp_path):
    two.call(one_step_with_a_prefix, tmp_path)


OTHERS = ("kto", "orpo", "reward", "rloo", "online_dpo", "distillation")


@pytest.mark.parametrize(("method", "layout"), cases(*tiny.covering(OTHERS, ["fsdp", "context"])))
def test_the_other_methods_give_the_plain_gradient(method, layout, two, tmp_path):
    two.call(one_step, method, "llama", False, LAYOUTS[layout], tmp_path)


@pytest.mark.parametrize(
    ("architecture", "layout"),
    cases(
        *((name, "fsdp") for name in ("experts", "hybrid", "gpt2", "delta", "sinks")),
        *((name, "tensor") for name in ("qwen3", "gemma2", "experts")),
        *((name, "context") for name in ("gemma2", "experts", "mamba 2", "sinks", "chunks")),
        ("experts", "replicated"),
    ),
)
def test_other_architectures_give_the_plain_gradient(architecture, layout, two, tmp_path):
    two.call(one_step, "sft", architecture, False, LAYOUTS[layout], tmp_path)


def test_a_ranks_only_micro_batch_of_experts_runs_once(two, tmp_path):
    assert two.call(passes_without_gradients, tmp_path, {"batch_size": 8}) == [(0, 1)] * 2


def count_gathers(stage, folder):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

    with mock.patch.object(fsdp, "foreach_all_gather", wraps=fsdp.foreach_all_gather) as gather:
        fields = {"deepspeed": {"zero_optimization": {"stage": stage}}, "batch_size": 8}
        trainer = steps.make("SFT", tiny.model(), folder, tiny.completion_rows(), fields)
        gather.reset_mock()
        trainer.compute_gradients(trainer.train_examples[:2])
    return gather.call_count, trainer.memory_plan.breakdown["gathered weights"]


@needs_fsdp
def test_zero2_gathers_a_layer_once_and_zero3_twice(two, tmp_path):
    (calls, size), (calls_of_3, size_of_3) = (two.call(count_gathers, stage, tmp_path)[0] for stage in (2, 3))
    assert (calls, calls_of_3) == (1 + 2, 1 + 2 * 2) and size > size_of_3  # The root, and two layers.


@pytest.mark.parametrize("layout", cases("fsdp") + cases("tensor", "context", "fsdp, as zero2", slow=True))
def test_layouts_combine_with_lora_checkpointing_and_offloading(layout, two, tmp_path):
    switch = LAYOUTS[layout] | {"activation_checkpointing": "selective", "activation_offloading": True}
    two.call(one_step, "dpo", "llama", True, switch, tmp_path)


@pytest.mark.parametrize("layout", cases("fsdp") + cases("tensor", slow=True))
def test_sharded_bf16_is_close_to_the_plain_gradient(layout, two, tmp_path):
    two.call(one_step, "sft", "llama", False, LAYOUTS[layout] | {"bf16": True}, tmp_path, 0.06)


@pytest.mark.parametrize(
    ("method", "layout", "adapter"),
    cases(("kto", "replicated", False), ("rloo", "fsdp", False), ("dpo", "fsdp", True), ("sft", "tensor", False))
    + cases(*product(steps.METHODS, ["replicated", "fsdp"], [False]), ("dpo", "fsdp, as zero2", True), slow=True),
)
def test_the_padded_path_gives_the_plain_gradient(method, layout, adapter, two, tmp_path):
    """Three micro-batches leave one rank a dummy."""
    switch = LAYOUTS[layout] | {"padded": True, "per_device_train_batch_size": 3}
    two.call(one_step, method, "llama", adapter, switch, tmp_path)


def losses_with_momentum(folder, switch, max_steps=4):
    class WithMomentum(burnish.SFTTrainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    settings = {"batch_size": 8, "max_steps": max_steps, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    trainer = steps.make(WithMomentum, tiny.model(), folder, tiny.completion_rows(), settings | switch)
    trainer.train(resume_from_checkpoint=True)
    return tiny.logged(trainer)


@pytest.mark.parametrize("layout", cases("fsdp", "tensor"))
def test_a_users_optimizer_runs_on_shards_and_resumes_in_one_process(layout, two, tmp_path):
    two.call(losses_with_momentum, tmp_path / "moved", LAYOUTS[layout], 2)
    expected = losses_with_momentum(tmp_path / "alone", {})
    assert losses_with_momentum(tmp_path / "moved", {}) == pytest.approx(expected, rel=1e-4)


def few_rows(switch, folder, changes):
    model, rows = tiny.model(**changes), tiny.completion_rows()[3:4]
    copy = plain.copy_of(model)
    plain.assert_same_step(steps.make("SFT", model, folder, rows, switch), copy, plain.sft_loss(copy, rows))


@pytest.mark.parametrize("layout", cases("replicated", "fsdp", "context"))
def test_a_rank_without_rows_and_sizes_that_do_not_divide(layout, two, tmp_path):
    odd = {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 30, "vocab_size": 273}
    two.call(few_rows, LAYOUTS[layout], tmp_path, odd)


def step_with_images(folder):
    """Only the first rank's row has one."""
    rows = [seeing.completion_rows()[1], {"prompt": "z" * 30, "completion": "no picture", "images": []}]
    model = seeing.model("idefics3")
    copy = plain.copy_of(model)
    trainer = seeing.trainer("SFT", "idefics3", model, folder, rows, FSDP)
    plain.assert_same_step(trainer, copy, -torch.cat(seeing.logprobs(copy, "idefics3", rows, "completion")).mean())


@needs_fsdp
def test_a_rank_without_images_does_not_hang(two, tmp_path):
    two.call(step_with_images, tmp_path)


def seeing_step(layout, folder):
    plain.assert_same_step(*seeing.dpo("qwen2_5_vl", folder, LAYOUTS[layout] | {"batch_size": 8}))


@pytest.mark.parametrize("layout", cases("fsdp", "context", "tensor"))
def test_images_under_each_layout(layout, two, tmp_path):
    two.call(seeing_step, layout, tmp_path)


def steady_reward(completion_ids, **columns):
    return [sum(ids) % 11 for ids in completion_ids]


def curve(name, folder, changes, stop_after=None):
    """The metrics of a whole run, without dropout and with rewards that draw nothing."""
    runs.noisy_reward = steady_reward
    if "grpo" in name:  # samples end early and unevenly
        changes = {"eos_token_id": list(range(5, 60))} | changes
    callbacks = [tiny.At(stop_after, lambda control: setattr(control, "should_training_stop", True))]
    trainer = runs.make(
        name, folder, dropout=0.0, callbacks=callbacks, **{"eval_strategy": "steps", "eval_steps": 4} | changes
    )
    trainer.train()
    return {key: tiny.logged(trainer, key) for key in ("loss", "grad_norm", "eval_loss")}


def assert_same_curve(found, expected):
    for name, values in expected.items():
        assert values and found[name] == pytest.approx(values, rel=2e-3, abs=2e-5), name


@pytest.fixture
def alone(monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "noisy_reward", runs.noisy_reward)
    return lambda name, **changes: curve(name, tmp_path / "alone", changes)


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(("grpo", "fsdp"))
    + cases(("grpo", "tensor"), ("dpo with lora", "fsdp"), ("grpo", "replicated"), ("grpo", "context"), slow=True)
    + cases(*((name, "fsdp") for name in ("kto", "rloo", "online dpo", "distillation")), slow=True)
    + cases(("grpo", "fsdp, as zero2"), ("dpo with lora", "fsdp, as zero2"), slow=True),
)
def test_a_whole_run_follows_the_one_process_curve(name, layout, two, alone, tmp_path):
    first, second = two.call(curve, name, tmp_path / "ranks", LAYOUTS[layout])
    assert first == second
    assert_same_curve(first, alone(name))


@pytest.mark.parametrize(
    "architecture",
    tiny.quick(["topk", "batchtopk", "matryoshka_batchtopk", "jumprelu", "gated"], "batchtopk", "jumprelu", "gated"),
)
def test_saes_train_data_parallel(architecture, two, alone, tmp_path):
    changes = {"architecture": architecture, "train_batch_size_tokens": 33}
    assert_same_curve(two.call(curve, "topk saes", tmp_path / "ranks", changes)[0], alone("topk saes", **changes))
    dead = [[line.get("k3/dead_latents") for line in runs.metrics(tmp_path / name)] for name in ("ranks", "alone")]
    assert dead[0] == dead[1] and any(dead[0])


@pytest.mark.parametrize(
    ("name", "before", "after"),
    cases(("dpo", None, "fsdp"), ("sft with lora", "tensor", None), ("grpo", "replicated", "tensor"))
    + cases(
        ("sft", "fsdp", None), ("grpo", "fsdp", "tensor"), ("sft with lora", "tensor", "fsdp and context"), slow=True
    )
    + cases(
        ("rloo with a synced reference", "fsdp", None),
        ("rloo with a synced reference", "tensor", "fsdp, offloaded"),
        ("grpo with adaptive entropy", "replicated", "fsdp"),
        slow=True,
    ),
)
def test_a_checkpoint_resumes_on_another_layout(name, before, after, two, alone, tmp_path):
    def run(layout, changes, stop_after=None):
        arguments = name, tmp_path / "moved", LAYOUTS.get(layout, {}) | changes, stop_after
        return curve(*arguments) if layout is None else two.call(curve, *arguments)[0]

    expected = alone(name)
    run(before, {}, 4)
    assert_same_curve(run(after, {"resume_from_checkpoint": True}), expected)


def from_a_folder(source, folder, switch, adapter):
    """Train, save, and return how many values of weights this rank read and holds."""
    read, load = [], transformers.AutoModelForCausalLM.from_pretrained
    args = burnish.DPOConfig(**tiny.settings(folder, max_steps=2, batch_size=4, learning_rate=1e-3, **switch))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: read.append(a) or load(*a, **k)
        )
        config = LoraConfig(r=2, target_modules="all-linear") if adapter else None
        reference = None if adapter else Path(source)
        trainer = burnish.DPOTrainer(source, reference, args, train_dataset=tiny.preference_rows(), peft_config=config)
    trainer.train()
    trainer.save_model()
    models = trainer.model, trainer._reference.model.runner.model
    return len(read), [sum(getattr(w, "_local_tensor", w).numel() for w in model.parameters()) for model in models]


@pytest.mark.parametrize(("layout", "adapter"), cases(("fsdp", False), ("fsdp", True), ("tensor", False)))
def test_one_rank_reads_the_weights_and_the_saved_model_is_whole(layout, adapter, two, llama, tmp_path):
    (reads, held), (other_reads, _) = two.call(from_a_folder, llama, tmp_path / "ranks", LAYOUTS[layout], adapter)
    _, whole = from_a_folder(llama, tmp_path / "alone", {}, adapter)
    assert reads and not other_reads
    assert all(part <= (0.5 if layout == "fsdp" else 0.7) * size for part, size in zip(held, whole, strict=True))

    def opened(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(llama if adapter else folder)
        return (PeftModel.from_pretrained(model, folder) if adapter else model)(torch.arange(9)[None]).logits

    torch.testing.assert_close(opened(tmp_path / "ranks"), opened(tmp_path / "alone"), atol=2e-3, rtol=0)


def signalled(folder):
    callback = tiny.At(3, lambda control: process_info().rank == 1 and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        runs.make("sft", folder, callbacks=[callback], save_steps=100).train()


def test_a_signal_to_one_rank_saves_and_stops_all(two, tmp_path):
    two.call(signalled, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def refusal(architecture, switch, folder):
    with pytest.raises(burnish.BurnishError) as caught:
        steps.sft(tiny.model(architecture), folder, switch)
    return str(caught.value)


@pytest.mark.parametrize(
    ("architecture", "switch", "reason"),
    [
        ("llama", {"tp_size": 4}, "need a multiple of 4 processes"),
        ("gpt2", {"tp_size": 2}, "needs a tensor-parallel plan"),
        ("bloom", {"cp_size": 2}, "runs on separate ones"),
        ("llama", {"tp_size": 2, "optim": "adamw_8bit"}, "cannot be sharded"),
        ("llama", {"cp_size": 2, "padded": True}, "the padded path cannot use it"),
        ("llama", {"fsdp_cpu_offload": True}, "needs fsdp"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(architecture, switch, reason, two, tmp_path):
    assert all(reason in message for message in two.call(refusal, architecture, switch, tmp_path))


def step_size(switch):
    return burnish.SFTConfig(per_device_train_batch_size=3, gradient_accumulation_steps=2, **switch).examples_per_step


def test_the_batch_size_counts_data_parallel_processes(two):
    assert [two.call(step_size, switch)[0] for switch in ({}, {"tp_size": 2}, {"batch_size": 5})] == [12, 6, 5]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 50), max_size=12), st.integers(1, 5))
def test_ranks_are_balanced_by_tokens(lengths, ranks):
    groups = [[TokenSequence.from_ids([index] * length, 1)] for index, length in enumerate(lengths)]
    shares = split_across_ranks(groups, ranks)
    assert len(shares) == ranks and [length for share in shares for length in lengths[share]] == lengths
    assert max(sum(lengths[share]) for share in shares) <= sum(lengths) / ranks + max(lengths, default=0)


def rewards_through_a_server(url, folder, settings):
    trainer = trainer_on(url, folder, **settings)
    trainer.train()
    assert max(tiny.logged(trainer, "sampling/sampling_logp_difference/mean")) < 1e-3
    return tiny.logged(trainer, "reward")


@pytest.mark.parametrize("layout", cases("replicated", "fsdp"))
def test_ranks_share_a_server(layout, two, tmp_path):
    with FaultyVLLM() as healthy:
        first, second = two.call(rewards_through_a_server, healthy.url, tmp_path, LAYOUTS[layout])
    assert first == second and len(first) == 3
