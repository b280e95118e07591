"""The values of `optim` and `optim_args`, against the same torch optimizers in a plain loop."""

import pytest
import torch
from torch import optim

from burnish import BurnishError, SFTConfig

import plain
import runs
import steps
import tiny

ROWS = tiny.completion_rows()
needs_muon = pytest.mark.skipif(not hasattr(optim, "Muon"), reason="needs torch 2.9")
SETTINGS = {"max_steps": 3, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}


def hidden(model):
    return [weight for weight in model.model.layers.parameters() if weight.ndim == 2]


def bare_muon(model, lr=1e-2):
    return optim.Muon(hidden(model), lr=lr)


def muon_and_adamw(model):
    others = [weight for weight in model.parameters() if id(weight) not in set(map(id, hidden(model)))]
    muon = optim.Muon(hidden(model), 1e-2, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    return [muon, optim.AdamW(others, 1e-2, weight_decay=0)]


def assert_same_losses(trainer, make_optimizers):
    model = tiny.model()
    optimizers, expected = make_optimizers(model), []
    for _ in range(3):
        model.zero_grad()
        expected.append(plain.sft_loss(model, ROWS))
        expected[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    trainer.train()
    assert tiny.logged(trainer) == pytest.approx([loss.item() for loss in expected], rel=2e-4)


def of_torch(optimizer_class, **options):
    return lambda model: [optimizer_class(model.parameters(), 1e-2, **options)]


NAMED = [
    pytest.param("muon", "momentum=0.9", muon_and_adamw, marks=needs_muon),
    ("sgd", "momentum=0.9, nesterov=True", of_torch(optim.SGD, momentum=0.9, nesterov=True)),
    pytest.param(
        "rmsprop", "alpha=0.9,centered=1", of_torch(optim.RMSprop, alpha=0.9, centered=True), marks=pytest.mark.slow
    ),
    pytest.param("adagrad", None, of_torch(optim.Adagrad), marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("name", "options", "make_optimizers"), NAMED)
def test_a_named_optimizer_takes_torchs_steps(name, options, make_optimizers, tmp_path):
    settings = SETTINGS | {"optim": name, "optim_args": options}
    assert_same_losses(steps.make("SFT", tiny.model(), tmp_path, ROWS, settings), make_optimizers)


@needs_muon
@pytest.mark.parametrize("way", tiny.quick(["optimizers", "factory"], "factory"))
def test_torchs_muon_can_be_passed(way, tmp_path):
    model, factory = tiny.model(), type("Factory", (), {"__call__": staticmethod(bare_muon)})
    given = {"optimizers": (bare_muon(model), None)}
    arguments = given if way == "optimizers" else {"optimizer_cls_and_kwargs": (factory, {"lr": 1e-2})}
    assert_same_losses(steps.make("SFT", model, tmp_path, ROWS, SETTINGS, **arguments), lambda copy: [bare_muon(copy)])


@needs_muon
@pytest.mark.parametrize(
    ("run", "name", "options"),
    [
        ("sft in bf16", "muon", None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((run, "muon", "ns_steps=3") for run in ("sft of experts", "dpo with lora", "reward", "topk saes")),
                ("sft", "bare", None),
                ("sft", "sgd", "momentum=0.9"),
                ("sft in bf16", "adagrad", "lr_decay=0.1"),
                ("orpo", "rmsprop", None),
            ]
        ),
    ],
)
def test_a_resumed_run_has_the_same_bits(run, name, options, tmp_path):
    def make(folder, **arguments):
        named = {} if name == "bare" else {"optim": name, "optim_args": options}
        trainer = runs.make(run, tmp_path / folder, max_steps=4, **named, **arguments)
        trainer.optimizer = bare_muon(trainer.model) if name == "bare" else None
        return trainer

    unbroken, resumed = make("unbroken"), make("broken")
    unbroken.train()
    with pytest.raises(runs.Crash):
        make("broken", callbacks=[runs.crash_after(3)]).train()
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamw_torch", "eps=1", "Use the adam_"),
        ("sgd", "weight_decay=1", "It takes momentum, dampening, nesterov"),
        ("sgd", "momentum", "momentum cannot be ''"),
        ("sgd", "nesterov=true", "needs a momentum"),
    ],
)
def test_bad_optim_args_are_refused(name, options, message):
    with pytest.raises(BurnishError, match=message):
        SFTConfig(optim=name, optim_args=options)
