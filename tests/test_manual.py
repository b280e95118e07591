"""Every command, config and link in the manual and the examples is a real one."""

import ast
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import torch

import burnish
from burnish.cli import _TOOLS, main, parser

import plain
import steps
import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXTS = [path.read_text(encoding="utf-8") for path in (*PAGES, *ROOT.glob("examples/*.yaml"))]
COMMANDS = [
    line for text in TEXTS for line in re.findall(r"^(?:# |.*\.venv/bin/)?burnish ([a-z-]+(?: .*--.*)?)$", text, re.M)
]
SCRIPTS = [code for text in TEXTS for code in re.findall(r"```python\n(.*?)```", text, re.S)]
SCRIPTS += [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("examples/*.py"))]


class Parsed(Exception):
    pass


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_parses(command, monkeypatch):
    def parse(*arguments):
        parser.parse(*arguments)
        raise Parsed

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(parser, "launch_if_asked", lambda *arguments: None)
    for module in (import_module(f"burnish.cli.{name}") for name in ("train", *(tool[0] for tool in _TOOLS.values()))):
        monkeypatch.setattr(module, "parse", parse, raising=False)
    with pytest.raises(Parsed):
        main(shlex.split(command.replace("run.yaml", "examples/sft.yaml")))


def test_every_command_is_in_the_manual():
    named = set(re.findall(r"(?:`burnish |burnish |`)([a-z-]+)", "".join(TEXTS)))
    assert len(COMMANDS) > 10 and {*_TOOLS, *burnish._METHODS} <= named


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_a_script_imports_and_sets_what_exists(script):
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("burnish"):
            module, is_for_contributors = import_module(node.module), "class SimPOTrainer" in script
            assert {alias.name for alias in node.names} <= set(dir(module) if is_for_contributors else module.__all__)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in burnish.__all__ and "Config" in node.func.id:
            config = getattr(burnish, node.func.id)
            assert {keyword.arg for keyword in node.keywords} <= {*config.names(), None}
            config(**{item.arg: item.value.value for item in node.keywords if isinstance(item.value, ast.Constant)})


def test_the_recipe_for_a_method_trains_on_both_paths(tmp_path):
    (recipe,) = (script for script in SCRIPTS if "class SimPOTrainer" in script)
    exec(recipe, names := {"__name__": __name__})
    rows, model = tiny.preference_rows(), plain.copy_of(tiny.model())
    sides = [[plain.encode(row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected")]
    for padded in (False, True):
        chosen, rejected = (torch.stack([logps.mean() for logps in plain.logprobs(model, side)[0]]) for side in sides)
        trainer = steps.make(names["SimPOTrainer"], tiny.model(), tmp_path, rows, {"padded": padded})
        plain.assert_same_step(trainer, model, -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 0.5).mean())


def test_the_example_of_an_override_trains(tmp_path):
    (example,) = (script for script in SCRIPTS if "class WithZLoss" in script)
    exec(example, names := {"__name__": __name__})
    trainer = steps.make(names["WithZLoss"], tiny.model(), tmp_path, tiny.completion_rows(), {})
    assert 0.002 < trainer.train().training_loss - plain.sft_loss(tiny.model(), tiny.completion_rows()) < 0.005


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        text = target.read_text(encoding="utf-8").lower().replace(",", "").replace("-", " ") if anchor else ""
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text, link
