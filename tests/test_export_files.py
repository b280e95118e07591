"""What `burnish export` leaves on disk and in the process table, however it ends."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import burnish
from burnish.cli import main
from burnish.tools.gguf import check, staging
from burnish.utils import InputError, RunError

import exports
from exports import needs_llama_cpp

gguf = pytest.importorskip("gguf")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@needs_llama_cpp
def test_the_command_checks_the_file_whatever_the_environment_says(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "gemma")
    monkeypatch.setenv("http_proxy", "unusable://")
    listening, stopping = [], check.check_stopping

    def look_and_check(*arguments):
        sockets = [socket for child in psutil.Process().children(True) for socket in child.net_connections()]
        listening.extend(socket.laddr.ip for socket in sockets if socket.status == "LISTEN")
        return stopping(*arguments)

    monkeypatch.setattr(check, "check_stopping", look_and_check)
    assert main(["export", llama, "--format", "GGUF", "--quantization", "Q8_0", "--output", f"{tmp_path}/a.gguf"]) == 0
    printed = capsys.readouterr().out
    assert "token ids, the rendered prompt, next-token probabilities, stopping" in printed and "KL from" in printed
    assert names(tmp_path) == ["Modelfile", "a.gguf"] and listening == ["127.0.0.1"]
    assert not any("llama" in child.name() for child in psutil.Process().children(True))


def test_without_llama_cpp_it_says_what_it_could_not_check(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = burnish.export(llama, tmp_path / "new" / "a.gguf")
    assert result.kl is None and not result.checked and len(result.not_checked) == 4
    assert "Not checked: token ids" in caplog.text and "conda install -c conda-forge llama.cpp" in caplog.text
    metadata, tensors = exports.read(result.path)
    assert metadata["tokenizer.chat_template"] and "output.weight" not in tensors
    assert [tensors[f"blk.0.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")] == ["Q8_0", "F16"]
    with pytest.raises(InputError, match=r"q4_k_m needs llama-quantize.*conda install"):
        burnish.export(llama, tmp_path / "b.gguf", quantization="q4_k_m")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match="pip install gguf"):
        burnish.export(llama, tmp_path / "b.gguf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "a.gguf"], "Name one model"),
        (["MODEL"], "--output is required"),
        (["MODEL", "--output", f"{__file__}/a.gguf"], "is not a folder"),
        (["MODEL", "--output", "new/"], "Name a file in it"),
        (["MODEL", "--output", "a.gguf", "--chat_template_kwargs", '{"x y": 1}'], "does not read"),
        (["MODEL", "--output", "."], "Name a file in it"),
        (["MODEL", "--output", "a\nSYSTEM b"], "A Modelfile cannot name"),
        (["MODEL", "--output", "a.gguf", "--format", "onnx"], "format cannot be 'onnx'"),
        (["MODEL", "--output", "a.gguf", "--quantization", "q7"], "'q8_0'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", *(llama if argument == "MODEL" else argument for argument in arguments)]) == 2
    assert message in capsys.readouterr().err and not names(tmp_path)


@pytest.mark.parametrize("has_links", [True, False])
def test_nothing_is_overwritten(has_links, llama, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    mine = ["Modelfile", "a.gguf", "c.Modelfile"]
    for name in mine:
        (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(InputError, match="already exists"):
        burnish.export(llama, tmp_path / "a.gguf")
    for name, expected in (("b.gguf", "b.Modelfile"), ("c.gguf", "c.2.Modelfile")):
        modelfile = burnish.export(llama, tmp_path / name, verify=False).modelfile
        assert modelfile.name == expected and modelfile.read_text(encoding="utf-8").startswith(f"FROM ./{name}\n")
    assert "because verify is false" in caplog.text

    monkeypatch.setattr(staging.io, "sync", lambda path: (tmp_path / "late.gguf").write_bytes(b"mine"))
    with pytest.raises(InputError, match="already exists"):
        burnish.export(llama, tmp_path / "late.gguf", verify=False)
    assert all((tmp_path / name).read_bytes() == b"mine" for name in [*mine, "late.gguf"]) and len(names(tmp_path)) == 8


def test_a_failed_write_leaves_nothing(llama, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    exports.install(monkeypatch, tmp_path / "bin", "llama-quantize", 'echo half > "$2"; echo failed to write; exit 1')
    with pytest.raises(RunError, match=r"llama-quantize failed.*failed to write"):
        burnish.export(llama, tmp_path / "a.gguf", quantization="q4_k_m", verify=False)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fill_disk)
    with pytest.raises(RunError, match=r"Cannot write .*a\.gguf: No space left"):
        burnish.export(llama, tmp_path / "a.gguf", verify=False)
    assert names(tmp_path) == ["bin"]


def test_only_the_leftovers_of_an_export_that_has_ended_are_removed(tmp_path):
    with staging.scratch_folder(tmp_path) as running:
        shutil.copytree(running, tmp_path / ".export-old.burnish-partial")
        with staging.scratch_folder(tmp_path) as other:
            assert names(tmp_path) == sorted([running.name, other.name])
    assert not names(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "ending",
    [signal.SIGKILL, *(pytest.param(name, marks=pytest.mark.slow) for name in (signal.SIGTERM, signal.SIGINT))],
)
def test_a_killed_export_leaves_no_file_and_no_server(ending, llama, tmp_path, monkeypatch):
    exports.install(monkeypatch, tmp_path / "bin", "llama-server", f"touch {tmp_path}/started; exec sleep 300")
    output = tmp_path / "out" / "a.gguf"
    with subprocess.Popen([sys.executable, "-m", "burnish", "export", llama, "--output", output]) as process:
        try:
            wait_until(lambda: (tmp_path / "started").exists() or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            assert len(children) >= 3 and not list(tmp_path.rglob("*.gguf"))
        finally:
            process.send_signal(ending)
    wait_until(lambda: all(map(has_ended, children)))
    assert not names(output.parent)
