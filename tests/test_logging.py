"""Logging, and the other helpers that must leave the caller's process as they found it."""

import gc
import io
import logging
import os
import random
import sys

import numpy as np
import pytest
import torch

import burnish
from burnish import cli
from burnish.cli import train
from burnish.utils.hardware import tuned_cpu_allocator
from burnish.utils.logging import logger, verbosity
from burnish.utils.seeds import preserve_rng_state, seed_everything

CPU = torch.device("cpu")


def test_a_line_is_escaped_for_stderr_and_for_the_users_handlers(capsys, caplog):
    logger.debug("hidden")
    logger.info("100% \x1b[2J")
    assert capsys.readouterr() == ("", "burnish: 100% \\x1b[2J\n") and caplog.messages == ["100% \\x1b[2J"]


def test_only_the_main_process_logs(capsys, caplog, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    logger.warning("line")
    assert not capsys.readouterr().err and not caplog.records


@pytest.mark.parametrize(("level", "printed"), [(logging.INFO, "line\n"), (logging.ERROR, "burnish: line\n")])
def test_a_line_is_printed_once_beside_the_applications_console_handler(level, printed, capsys, monkeypatch):
    handler = logging.StreamHandler()
    handler.setLevel(level)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    logger.info("line")
    assert capsys.readouterr().err == printed


@pytest.mark.parametrize(("level", "lines"), [("debug", 3), ("passive", 2), ("info", 2), ("warning", 1), ("error", 0)])
def test_verbosity_takes_transformers_names_and_is_undone(level, lines, capsys):
    with verbosity(level):
        for log in (logger.debug, logger.info, logger.warning):
            log("line")
    assert capsys.readouterr().err.count("line") == lines and logger.getEffectiveLevel() == logging.INFO


def test_a_failed_write_is_not_swallowed(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), encoding="utf-8", write_through=True) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        with pytest.raises(BrokenPipeError):
            logger.info("line")
    with pytest.raises(ValueError, match="closed file"):
        logger.info("line")


def test_seeding_for_a_device_gives_the_same_draws_and_can_be_undone():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seed_everything(0, "round", device=CPU)
    first, second = draw(), draw()
    seed_everything(0, "round", device=CPU)
    assert draw() == first
    with pytest.raises(KeyError), preserve_rng_state(CPU):
        seed_everything(1, "round", device=CPU)
        raise KeyError
    assert draw() == second


def test_the_tuned_allocator_nests_and_puts_the_environment_back(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "7"})
    with tuned_cpu_allocator(CPU, False), tuned_cpu_allocator(torch.device("meta"), True):
        assert os.environ == {"LRU_CACHE_CAPACITY": "7"}
    with tuned_cpu_allocator(CPU, True):
        with tuned_cpu_allocator(CPU, True):
            pass
        assert os.environ == {"LRU_CACHE_CAPACITY": "7", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "160"}
    assert os.environ == {"LRU_CACHE_CAPACITY": "7"}


def test_the_command_pauses_garbage_collection_only_for_its_imports(monkeypatch):
    states, stdout = [], sys.stdout
    monkeypatch.setattr(burnish, "__getattr__", lambda name: gc.isenabled())
    monkeypatch.setattr(train, "train_and_save", lambda recipe: states.extend([recipe.trainer_class, gc.isenabled()]))
    assert cli.main(["sft", "--model_name_or_path", "model", "--dataset_name", "rows.jsonl"]) == 0
    assert states == [False, True] and sys.stdout is stdout
