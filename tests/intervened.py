"""Interventions, the plain forward hooks that they stand for, and a step that has both."""

from unittest import mock

import pytest
import torch

from burnish import Ablate, Steer, Watch

import plain
import steps
import tiny

U, V, W = torch.randn(3, 32, generator=torch.Generator().manual_seed(1))
INNER = torch.randn(2, 48, generator=torch.Generator().manual_seed(2))
LAST = "blocks.1.hook_resid_post"


def interventions(is_split=False):
    """Under tensor parallelism, no rank has all of the MLP's inner activations."""
    return [
        Steer(U, hook_name="model.layers.0", strength=0.3),
        Ablate(W, hook_name="blocks.1.hook_resid_mid"),
        *([] if is_split else [Ablate(INNER, hook_name="blocks.0.mlp.hook_post")]),
        Steer(W, hook_name="model.layers.1.self_attn.o_proj", strength=-0.2),
        Watch(V, hook_name=LAST, name="before"),
        Ablate(V, hook_name=LAST),
        Steer(V, hook_name=LAST, strength=0.5),
        Watch(V, hook_name=LAST, name="after"),
    ]


def without(values, rows):
    return values - values @ torch.linalg.pinv(rows := torch.atleast_2d(rows)) @ rows


def with_plain_hooks(model, is_split=False, seen=None):
    """`seen` gets what the first Watch measures in each pass."""
    for module in model.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    first, second = (module for name, module in model.named_modules() if name.endswith(("layers.0", "layers.1")))
    stream = []

    def at_the_end(module, args, output):
        if seen is not None:
            seen.append(output.detach() @ V / V.norm())
        return without(output, V) + 0.5 * V

    first.register_forward_hook(lambda module, args, output: output + 0.3 * U)
    if not is_split:
        first.mlp.down_proj.register_forward_pre_hook(lambda module, args: without(args[0], INNER))
    second.register_forward_pre_hook(lambda module, args: stream.append(args[0]))
    second.self_attn.o_proj.register_forward_hook(lambda module, args, output: output - 0.2 * W)
    second.self_attn.register_forward_hook(lambda _, args, out: (without(stream[-1] + out[0], W) - stream.pop(), None))
    second.register_forward_hook(at_the_end)
    return model


def one_step(method, adapter, switch, folder, tolerance=2e-5):
    """The policy and its reference have them, and a teacher, which is wider, has none."""
    copy_of, is_split, seen = plain.copy_of, "tp_size" in switch, []

    def hooked(model):
        return with_plain_hooks(copy_of(model), is_split, seen) if model.config.hidden_size == 32 else copy_of(model)

    with mock.patch.object(plain, "copy_of", hooked):
        settings = switch | {"interventions": interventions(is_split)}
        trainer, model, loss = steps.METHODS[method](steps.build(method, adapter=adapter), folder, settings)
    plain.assert_same_step(trainer, model, loss, tolerance)
    assert tiny.logged(trainer, "watch/after") == pytest.approx([0.5 * V.norm().item()], rel=5 * tolerance)
    if method == "sft":
        sequences = [plain.encode(row["prompt"], row["completion"]) for row in tiny.completion_rows()]
        trained = torch.cat([row[start : len(ids)] for row, (ids, start) in zip(seen[0], sequences, strict=True)])
        assert tiny.logged(trainer, "watch/before") == pytest.approx([trained.mean().item()], abs=5 * tolerance)
    return trainer


def one_step_on_a_rank(*arguments):
    one_step(*arguments)


def rewards_by_watching(switch, folder):
    """A Watch is a reward, and other rewards can read it."""
    model, watch, found = tiny.model(), Watch(V, hook_name=LAST, name="v"), []
    expected = plain.copy_of(model)

    def compared(prompts, completion_ids, watch, **columns):
        for prompt, ids, means in zip(prompts, completion_ids, watch, strict=True):
            with expected.model.layers[1].register_forward_hook(lambda _, args, output: found.append(output[0] + U)):
                expected(torch.tensor([tiny.tokenizer().encode(prompt) + ids]))
            assert means["v"] == pytest.approx((found[-1][-len(ids) :] @ V / V.norm()).mean().item(), abs=1e-4)
        return [means["v"] for means in watch]

    settings = {"batch_size": 6, "num_generations": 2, "max_completion_length": 9, "micro_batch_tokens": 40} | switch
    arguments = {"reward_funcs": [compared, watch], "interventions": [Steer(U, hook_name=LAST)]}
    trainer = steps.make("GRPO", model, folder, tiny.prompt_rows(3), settings, **arguments)
    trainer.train()
    assert found and tiny.logged(trainer, "rewards/v/mean") == tiny.logged(trainer, "rewards/compared/mean")
