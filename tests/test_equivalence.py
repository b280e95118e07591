"""A switch never changes the result: methods by models by switches, against `plain`."""

from functools import partial
from itertools import product
from typing import get_args

import pytest
import torch
from marks import needs_accelerator

from burnish.config.preference import DPOLoss
from burnish.utils.hardware import supports_fast_bf16

import plain
import plain_losses
import steps
import tiny
from steps import METHODS, build, sft

SWITCHES = {
    "one micro-batch": {"micro_batch_tokens": 10_000},
    "uneven micro-batches": {"micro_batch_tokens": 90},
    "a row at a time": {"micro_batch_tokens": 1},
    "checkpointing": {"micro_batch_tokens": 200, "activation_checkpointing": True},
    "selective checkpointing": {"micro_batch_tokens": 200, "gradient_checkpointing": "selective"},
    "offloading": {"micro_batch_tokens": 200, "activation_offloading": True},
    "selective, offloaded": {"activation_checkpointing": "selective", "activation_offloading": True},
    "both": {"micro_batch_tokens": 200, "activation_checkpointing": True, "activation_offloading": True},
    "padded": {"padded": True, "batch_size": 8, "per_device_train_batch_size": 3},
}
PADDED_AND_CHECKPOINTED = SWITCHES["padded"] | {"activation_checkpointing": True, "activation_offloading": True}


VARIANTS = [
    ("sft", {"loss_type": "dft"}),
    ("sft", {"label_smoothing_factor": 0.2}),
    # At its default tau, DiscoPOP's gate magnifies fp32's own rounding up to the tolerance, with every switch off too.
    *(("dpo", {"loss_type": name, "label_smoothing": 0.1, "discopop_tau": 0.2}) for name in get_args(DPOLoss)),
    *(("dpo", {"f_divergence_type": name}) for name in ("forward_kl", "js_divergence", "alpha_divergence")),
    ("dpo", {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.5], "beta": 0.3}),
    ("dpo", {"ld_alpha": 0.25}),
    ("dpo", {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
    ("kto", {"loss_type": "apo_zero_unpaired"}),
    ("kto", {"desirable_weight": 0.5, "undesirable_weight": 2.0}),
    ("reward", {"center_rewards_coefficient": 0.1}),
    *(
        ("grpo", {"loss_type": name, "beta": beta, "mask_truncated_completions": masked})
        for name in ("dapo", "grpo", "dr_grpo", "bnpo", "cispo")
        for beta, masked in ((0.0, True), (0.5, False), (0.5, True))
    ),
    ("grpo", {"beta": 0.5, "use_bias_correction_kl": False, "temperature": 0.9}),
    ("grpo", {"scale_rewards": "batch", "importance_sampling_level": "sequence"}),
    ("grpo", {"scale_rewards": "none"}),
    ("grpo", {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.5}),
    ("grpo", {"loss_type": "sapo", "entropy_coef": 0.3}),
    ("grpo", {"top_entropy_quantile": 0.3, "entropy_coef": 0.3, "mask_truncated_completions": True}),
    ("grpo", {"loss_type": "vespo", "top_entropy_quantile": 0.6, "beta": 0.5}),
    ("rloo", {"beta": 0.0, "normalize_advantages": True, "reward_clip_range": (0, 2)}),
    ("rloo", {"mask_truncated_completions": True}),
    ("online_dpo", {"loss_type": "ipo"}),
    ("distillation", {"beta": 0.0, "teacher": "hybrid"}),
    ("distillation", {"beta": 0.3, "temperature": 0.8}),
]


def has_no_classifier(method, architecture, *others):
    return (method, architecture) == ("reward", "hybrid")


MODELS = [model for model in product(METHODS, tiny.ARCHITECTURES) if not has_no_classifier(*model)]
# With the tests' larger weights, this model's own plain gradient magnifies any rounding about a hundredfold.
SMALL_WEIGHTS = {"delta": {"initializer_range": 0.02}}
COMBINATIONS = tiny.covering(METHODS, tiny.ARCHITECTURES, SWITCHES, together=2, unless=has_no_classifier)


@pytest.mark.parametrize(("method", "architecture", "switch"), COMBINATIONS)
def test_a_switch_gives_the_plain_gradient(method, architecture, switch, tmp_path):
    step = METHODS[method](build(method, architecture), tmp_path, SWITCHES[switch])
    assert step[0].model_wrapper.runner.can_pack
    plain.assert_same_step(*step)


@pytest.mark.parametrize(
    ("method", "architecture", "switch", "adapter"),
    tiny.covering(["sft", "dpo", "grpo"], tiny.TODAYS, SWITCHES, [False, True]),
)
def test_todays_layers_give_the_plain_gradient(method, architecture, switch, adapter, tmp_path):
    changes = SMALL_WEIGHTS.get(architecture, {}) if adapter else {}
    step = METHODS[method](build(method, architecture, adapter, **changes), tmp_path, SWITCHES[switch])
    runner = step[0].model_wrapper.runner
    assert runner.can_pack and runner.packed_limit is None and not runner.mixer_traits.fork_problem
    plain.assert_same_step(*step)


@pytest.mark.parametrize(("variant", "switch"), tiny.covering(VARIANTS, ["uneven micro-batches", "padded"]), ids=str)
def test_each_loss_gives_the_plain_gradient(variant, switch, tmp_path):
    method, options = variant
    plain.assert_same_step(*METHODS[method](build(method), tmp_path, SWITCHES[switch], **options))


@pytest.mark.parametrize(
    ("method", "switch"), tiny.covering(METHODS, ["uneven micro-batches", "selective checkpointing", "both", "padded"])
)
def test_an_adapter_gets_the_plain_gradient(method, switch, tmp_path):
    plain.assert_same_step(*METHODS[method](build(method, adapter=True), tmp_path, SWITCHES[switch]))


@pytest.mark.parametrize("method", tiny.quick(METHODS, "sft", "dpo", "distillation"))
def test_the_padded_path_combines_with_checkpointing_and_offloading(method, tmp_path):
    plain.assert_same_step(*METHODS[method](build(method), tmp_path, PADDED_AND_CHECKPOINTED))


@pytest.mark.parametrize(("method", "precision"), tiny.covering(["sft", "dpo", "grpo"], ["bf16", "fp16"]))
def test_the_padded_path_is_close_to_the_plain_gradient_in_half_precision(method, precision, tmp_path):
    step = METHODS[method](build(method), tmp_path, SWITCHES["padded"] | {precision: True})
    plain.assert_same_step(*step, tolerance=0.1 if precision == "bf16" else 0.02)


@pytest.mark.parametrize(("method", "rows"), tiny.covering(METHODS, [2, 1, 8]))
def test_only_the_product_of_the_batch_sizes_counts(method, rows, tmp_path):
    switch = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows}
    plain.assert_same_step(*METHODS[method](build(method), tmp_path, switch))


@pytest.mark.parametrize("precision", [{"bf16": True}, {"fp16": True}], ids=str)
@pytest.mark.parametrize(
    "architecture",
    tiny.quick(
        ["llama", "gemma2", "gpt2", "hybrid", "delta", "mamba 2", "chunks"], "llama", "gemma2", "gpt2", "mamba 2"
    ),
)
def test_half_precision_is_close_to_the_plain_gradient(architecture, precision, tmp_path):
    model = tiny.model(architecture, **SMALL_WEIGHTS.get(architecture, {}))
    step = sft(model, tmp_path, precision | {"micro_batch_tokens": 90})
    plain.assert_same_step(*step, tolerance=0.06 if "bf16" in precision else 0.01)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_close_to_the_plain_gradient_in_bf16(method, tmp_path):
    plain.assert_same_step(*METHODS[method](build(method), tmp_path, {"bf16": True}), tolerance=0.1)


@pytest.mark.parametrize(
    "switch", tiny.quick(["one micro-batch", "a row at a time", "padded"], "a row at a time", "padded")
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRPO", {"epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.2}),
        ("GRPO", {"epsilon": 0.02, "importance_sampling_level": "sequence", "loss_type": "grpo"}),
        ("GRPO", {"loss_type": "cispo", "epsilon_high": 1.05}),
        ("GRPO", {"delta": 1.02, "epsilon_high": 0.01}),
        ("RLOO", {}),
        *(
            pytest.param("GRPO", options, marks=pytest.mark.slow)
            for options in (
                {"loss_type": "sapo", "sapo_temperature_neg": 3.0},
                {"loss_type": "vespo", "vespo_k_neg": 0.5},
                {"off_policy_mask_threshold": 0.1},
                {"top_entropy_quantile": 0.4, "entropy_coef": 0.1},
            )
        ),
    ],
    ids=str,
)
def test_a_later_step_of_a_round_clips_its_ratios(name, options, switch, tmp_path):
    """The last of four steps: two halves of the samples, twice."""
    model, later = tiny.model(), []
    first = plain.copy_of(model).requires_grad_(False)
    round = {"num_generations": 4, "batch_size": 4, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 4}
    settings = SWITCHES[switch] | round | options | {"learning_rate": 1e-3}
    rehearsal, sequences = steps.on_fixed_samples(name, tiny.model(), tmp_path, settings, steps.GROUP_REWARDS)
    rehearsal.add_callback(tiny.At(3, lambda control: later.append(plain.copy_of(rehearsal.model))))
    rehearsal.train()
    if options.get("loss_type") not in ("sapo", "vespo"):  # These have no clip.
        clipped = "cispo_clip_ratio" if "cispo" in options.values() else "clip_ratio/region_mean"
        assert tiny.logged(rehearsal, clipped)[-1] > 0
    step = later[0], first, sequences, steps.GROUP_REWARDS, steps.LIMIT, first, slice(4, 8)
    formula = partial(getattr(plain_losses, name.lower()), *step)
    loss = formula(**options)
    assert not options or loss != formula(), "The options change nothing."
    plain.assert_same_step(
        steps.on_fixed_samples(name, model, tmp_path, settings, steps.GROUP_REWARDS)[0], later[0], loss
    )


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["one micro-batch", "a row at a time", "padded"])
def test_aot_sorts_the_whole_step(switch, tmp_path):
    """The model is far from its reference, so that the two rank the pairs differently."""
    model, rows = tiny.model(), tiny.preference_rows(16)
    options = {"loss_type": ["aot", "aot_unpaired"], "label_smoothing": 0.2}
    settings = SWITCHES[switch] | options | {"batch_size": 16}
    trainer = steps.make("DPO", model, tmp_path, rows, settings, ref_model=tiny.model(seed=1))
    copy, reference = plain.copy_of(model), plain.copy_of(tiny.model(seed=1))
    assert plain_losses.dpo(copy, reference, rows, "aot") < plain_losses.dpo(copy, reference, rows) - 1e-3
    plain.assert_same_step(trainer, copy, plain_losses.dpo(copy, reference, rows, **options))


@pytest.mark.parametrize("padded", [False, True])
def test_packing_gives_the_gradient_of_its_rows(padded, tmp_path):
    plain.assert_same_step(*sft(tiny.model(), tmp_path, {"packing": True, "max_length": 160, "padded": padded}))


@pytest.mark.floors
@pytest.mark.parametrize(
    ("architecture", "changes", "notice"),
    [
        ("mamba", {"state_size": 4}, "repeats shared prefixes in its recurrent layers"),
        ("bloom", {}, "separate rows"),
        ("gpt_neox", {"intermediate_size": 48}, None),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}, None),
        ("mistral", {"intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 7}, None),
        ("cohere", {"intermediate_size": 48, "num_key_value_heads": 2, "logit_scale": 0.3}, None),
        ("granite", {"intermediate_size": 48, "num_key_value_heads": 2, "logits_scaling": 3.0}, None),
        ("phi", {"intermediate_size": 48}, None),
    ],
)
def test_other_architectures_are_exact_or_fall_back(architecture, changes, notice, tmp_path, capsys):
    plain.assert_same_step(*sft(tiny.model(architecture, **changes), tmp_path, SWITCHES["uneven micro-batches"]))
    said = capsys.readouterr().err
    assert notice in said if notice else "separate rows" not in said and "own output head" not in said


def test_a_head_that_does_more_than_its_config_says_is_kept(tmp_path, capsys):
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda module, args, output: output * 0.5)
    plain.assert_same_step(*sft(model, tmp_path, {}))
    assert "keeps its own output head" in capsys.readouterr().err


ALL_PATHS = ["norms", "rotary embeddings", "gated activations"]
FUSED_PATHS = {"gpt2": [], "experts": ALL_PATHS[:2]}


@pytest.mark.gpu
@needs_accelerator
@pytest.mark.parametrize(
    ("method", "architecture", "adapter", "switch"),
    [
        (*model, False, SWITCHES["uneven micro-batches"])
        for model in (*MODELS, *product(["sft", "dpo", "grpo"], tiny.TODAYS))
    ]
    + [
        (method, "llama", adapter, switch)
        for method in METHODS
        for adapter in (False, True)
        for switch in (*SWITCHES.values(), {"optimizer_offloading": True}, {"bf16": True}, {"fp16": True})
    ],
    ids=str,
)
def test_an_accelerator_gives_the_plain_gradient(method, architecture, adapter, switch, tmp_path):
    if switch.get("bf16") and not supports_fast_bf16(torch.accelerator.current_accelerator()):
        pytest.skip("This card has no bf16.")
    step = METHODS[method](build(method, architecture, adapter), tmp_path, switch | {"use_cpu": False})
    if torch.cuda.is_available():  # A fallback would pass too.
        runner = step[0].model_wrapper.runner
        assert runner.capabilities.use_flex_attention
        assert (
            architecture in tiny.TODAYS
            or runner.fused.paths == FUSED_PATHS.get(architecture, ALL_PATHS) + ["LoRA layers"] * adapter
        )
    plain.assert_same_step(*step, tolerance=0.1 if "bf16" in switch else 0.02 if "fp16" in switch else 1e-3)


@pytest.mark.parametrize("switch", ["uneven micro-batches", "both"])
@pytest.mark.parametrize(("method", "adapter"), [("sft", False), ("dpo", True), ("distillation", False)])
def test_products_through_onednn_give_the_plain_gradient(method, adapter, switch, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.kernels.layers._FEWEST_WEIGHTS", 1)
    model = build(method, adapter=True) if adapter else tiny.model(attention_bias=True, mlp_bias=method != "sft")
    plain.assert_same_step(*METHODS[method](model, tmp_path, SWITCHES[switch]))


@pytest.mark.parametrize(("bf16", "gap"), [(False, 1e-5), (True, 0.03)])
def test_weights_laid_out_for_decoding_give_the_trainers_log_probs(bf16, gap, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.kernels.layers._FEWEST_WEIGHTS", 1)
    settings = {"bf16": bf16, "max_completion_length": 40, "max_steps": 2, "learning_rate": 1e-2}
    rewards = {"reward_funcs": lambda completion_ids, **_: list(map(sum, completion_ids))}
    trainer = steps.make("GRPO", tiny.model(attention_bias=True), tmp_path, tiny.prompt_rows(), settings, **rewards)
    trainer.train()
    assert max(tiny.logged(trainer, "sampling/sampling_logp_difference/mean")) < gap
