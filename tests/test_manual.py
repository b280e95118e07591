"""The manual's examples run, and every command, config and link in it and in `examples/` is a real one."""

import ast
import io
import json
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import chdir
from importlib import import_module
from itertools import dropwhile, groupby
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import burnish
from burnish.cli import _TOOLS, main, parser
from burnish.config.training import TrainingConfig

import agents
import plain
import steps
import tiny

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items() if "samples" not in name}
GUIDES = [name for name in PAGES if name != "docs/benchmarks.md"]
SAMPLES = ("rows.jsonl", "test.jsonl", "pairs.jsonl", "prompts.jsonl", "text.txt")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
HUB_NAME = re.compile(r"(?:HuggingFaceTB|Qwen)/[\w.-]+")
OTHER_PROGRAMS = {"source", "cd", "echo", "git", "llama-server", "ollama", "lm_eval", "vllm"}
NEEDS_MORE = ("google/gemma-scope", "--report_to mlflow")  # These examples are parsed, but not run.


class Block(NamedTuple):
    page: str
    language: str
    text: str


def commands(text):
    """Yield the words of each shell command, without the variables that it sets and the folder of its program."""
    for line in text.replace("\\\n", " ").splitlines():
        for is_operator, words in groupby(shlex.split(line, comments=True), ("&&", "|").__contains__):
            if not is_operator:
                program, *arguments = dropwhile(re.compile(r"[A-Z_]+=").match, words)
                yield [program.removeprefix(".venv/bin/"), *arguments]


BLOCKS = [Block(page, language or "sh", code) for page, text in PAGES.items() for language, code in FENCE.findall(text)]
SHELL = [block.text for block in BLOCKS if block.language == "sh"]
SHELL += [
    line for path in ROOT.glob("examples/*.yaml") for line in re.findall("# (burnish .*)", path.read_text("utf-8"))
]
COMMANDS = list({shlex.join(words): words for text in SHELL for words in commands(text)}.values())
SCRIPTS = [block.text for block in BLOCKS if block.language == "python"]
SCRIPTS += [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("examples/*.py"))]
SPANS = [(page, span) for page in GUIDES for span in re.findall(r"`([^`]+)`", FENCE.sub("", PAGES[page]))]


class Parsed(Exception):
    pass


@pytest.fixture
def parse(monkeypatch):
    """A function that reads a command's flags as the command does, and returns its configs without running it."""

    def stop(*arguments):
        raise Parsed(parser.parse(*arguments))

    def parse(arguments):
        with pytest.raises(Parsed) as caught:
            main([word.replace("run.yaml", "examples/sft.yaml") for word in arguments])
        return caught.value.args[0]

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(parser, "launch_if_asked", lambda *arguments: None)
    for module in (import_module(f"burnish.cli.{name}") for name in ("train", *(tool[0] for tool in _TOOLS.values()))):
        monkeypatch.setattr(module, "parse", stop, raising=False)
    return parse


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(words[:2]))
def test_a_command_parses(words, parse):
    program, *arguments = words
    if program == "burnish":
        parse([word for word in arguments if word != "--help"])
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
        assert {name for names in re.findall(r"\.\[(.*?)\]", " ".join(words)) for name in names.split(",")} <= {*extras}
    elif program in ("python", "python3", "pytest"):
        assert all((ROOT / word).exists() for word in arguments if word.endswith(".py") and word != "train.py")
    else:
        assert program in OTHER_PROGRAMS


def test_every_other_block_is_read_as_its_language(parse, tmp_path):
    assert {block.language for block in BLOCKS} <= {"sh", "python", "yaml", "json", "text"}
    for block in BLOCKS:
        if block.language == "json":
            assert json.loads(block.text)
        elif block.language == "yaml":
            (tmp_path / "block.yaml").write_text(block.text, encoding="utf-8")
            configs = parse(["grpo", "--config", str(tmp_path / "block.yaml")])
            for key in re.findall(r"(?m)^(\w+):", block.text):
                assert any(getattr(config, key, None) for config in configs), key


def test_what_the_text_names_exists():
    reference = PAGES["docs/reference/commands.md"] + PAGES["docs/reference/configs.md"]
    flags = set(re.findall(r"`(?:--)?(\w+)`", reference)) | {"config", "help"}
    for page, span in SPANS:
        if span.startswith("burnish ") and not span.endswith("--help"):
            assert span.split()[1] in (*_TOOLS, *burnish._METHODS), (page, span)
        if span.startswith(("burnish ", "--")) and page != "docs/gpu.md":  # That page has the flags of a benchmark.
            assert set(re.findall(r"--(\w+)(?![\w*-])", span)) <= flags, (page, span)
        for path in re.findall(r"\b(?:tests|benchmarks|examples|docs)/[\w/]+\.\w+", span):
            assert (ROOT / path).exists(), (page, span)


def test_every_command_is_in_a_guide():
    text = "".join(PAGES[page] for page in GUIDES if "reference" not in page)
    assert {*_TOOLS, *burnish._METHODS} <= set(re.findall(r"(?:`?burnish |`)([a-z-]+)", text))


def test_the_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]().items():
        assert PAGES[f"docs/reference/{name}"] == text, "Run `python docs/reference/generate.py`."


def test_the_reference_has_every_pinned_name():
    words = set(re.findall(r"\w+", "".join(text for page, text in PAGES.items() if "reference" in page)))
    for owner, names in json.loads((ROOT / "tests/fixtures/public.json").read_bytes()).items():
        assert set(re.findall(r"[^\W\d]\w*", f"{owner} {names}")) <= words, owner


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A function that puts tiny models in place of the Hub's. They have a template with tools, and a layer 6."""
    folders = [tmp_path_factory.mktemp(name) for name in ("base", "instruct")]
    for seed, folder in enumerate(folders):
        tiny.model(seed=seed, num_hidden_layers=7).save_pretrained(folder)
        tiny.tokenizer(agents.KEEPING).save_pretrained(folder)
    return lambda text: HUB_NAME.sub(lambda name: folders["Instruct" in name[0]].as_posix(), text)


def run(blocks, stand_ins):
    """Run the examples in the current folder for two steps each, and yield the blocks of which anything has run."""
    with pytest.MonkeyPatch.context() as patch:
        total_steps = TrainingConfig.total_steps
        patch.setattr(TrainingConfig, "total_steps", lambda *arguments: min(total_steps(*arguments), 2))
        for block in (block for block in blocks if not any(need in block.text for need in NEEDS_MORE)):
            text = stand_ins(block.text)
            if block.language == "python":
                Path("train.py").write_text(text, encoding="utf-8")
                if "TrlParser" not in text:  # That script runs with the flags in the block after it.
                    runpy.run_path("train.py")
                yield block
            for words in commands(text) if block.language == "sh" else ():
                patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"What do bees make?\n"), encoding="utf-8"))
                if words[:2] == ["python", "train.py"]:
                    patch.setattr(sys, "argv", words[1:])
                    runpy.run_path("train.py")
                elif words[0] == "burnish":
                    demo = stand_ins("--model_name_or_path Qwen/Instruct").split() * (words[1] == "demo")
                    assert exit_status([*words[1:], *demo]) == 0, words
                else:
                    continue
                assert all(Path(name).exists() for name in re.findall(r"--output(?:_dir)? (\S+)", " ".join(words)))
                yield block


def exit_status(arguments):
    try:
        return main(arguments)
    except SystemExit as stop:  # `--help` and `--num_processes` end this way.
        return stop.code or 0


def blocks_of(page):
    return [block for block in BLOCKS if block.page == page]


def copy_samples(folder):
    for name in SAMPLES:
        shutil.copy(ROOT / "docs/samples" / name, folder)


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory, stand_ins):
    """The folder of the samples as the README's way from rows to a GGUF file leaves it."""
    pytest.importorskip("gguf")
    copy_samples(folder := tmp_path_factory.mktemp("samples"))
    with chdir(folder):
        list(run([block for block in blocks_of("README.md") if "docs/samples" in block.text], stand_ins))
    return folder


def test_the_readme_leads_from_rows_to_a_file_that_can_be_served(after_the_readme):
    scores = json.loads((after_the_readme / "scores/eval.json").read_bytes())
    assert scores["models"][1]["loss"]["mean"] < scores["models"][0]["loss"]["mean"]
    assert (after_the_readme / "model.gguf").read_bytes()[:4] == b"GGUF"


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_the_examples_of_a_page_run_in_order(page, stand_ins, after_the_readme, tmp_path, monkeypatch):
    copy_samples(tmp_path)
    if page != "README.md":
        shutil.copytree(after_the_readme, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = blocks_of("docs/saes.md")[:1] * (page == "docs/interventions.md")
    assert blocks_of(page)[0] in list(run([*before, *blocks_of(page)], stand_ins))


@pytest.mark.parametrize("page", GUIDES)
def test_a_page_opens_with_an_example_and_is_in_the_contents(page):
    assert "\n```" in PAGES[page].partition("\n## ")[0]
    assert page == "README.md" or f"]({page})" in PAGES["README.md"].partition("## Documentation")[2]


def test_no_two_examples_train_into_one_folder():
    """A reader runs them all in one place, and a run refuses the folder of another."""
    pattern = r'(?:--model_name_or_path .* --output_dir |[A-Z]Config\((?:output_dir=)?")([\w-]+)'
    folders = [name for block in BLOCKS if "/reference/" not in block.page for name in re.findall(pattern, block.text)]
    assert len(folders) == len(set(folders)) > 20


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
    exec(example.rpartition("\n\n\n")[0], names := {"__name__": __name__})
    trainer = steps.make(names["WithZLoss"], tiny.model(), tmp_path, tiny.completion_rows(), {})
    assert 0.002 < trainer.train().training_loss - plain.sft_loss(tiny.model(), tiny.completion_rows()) < 0.005


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", FENCE.sub("", PAGES[page])):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", target.read_text(encoding="utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link
