"""`burnish.export`, which writes a GGUF file and a Modelfile, and checks the file in llama.cpp."""

import math
from dataclasses import dataclass
from os import PathLike, fspath, sep
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.config.export import ExportConfig
from burnish.config.settings import user_path
from burnish.data.tokenization import tokenizer_of
from burnish.models import embedding_rows
from burnish.models.merging import check_can_merge, merge_weights
from burnish.models.reopening import quietly
from burnish.models.stored import StoredModel
from burnish.models.tokenizer import eos_token_ids
from burnish.tools.gguf import check, probes, programs, staging
from burnish.tools.gguf.architecture import Architecture, describe
from burnish.tools.gguf.check import Prediction
from burnish.tools.gguf.modelfile import modelfile
from burnish.tools.gguf.templates import set_variables
from burnish.tools.gguf.tensors import LazyTensor, convert_tensors
from burnish.tools.gguf.vocabulary import Vocabulary, convert_vocabulary
from burnish.utils import InputError, io, logger, require_package

_MAX_FP32_WEIGHTS = 2e9  # A larger model is checked and quantized from bf16, which halves the disk and the memory.
_CHECKS = ("token ids", "the rendered prompt", "next-token probabilities", "stopping")


@dataclass(frozen=True)
class ExportResult:
    """What `burnish.export` has written, and what it has checked."""

    path: Path
    modelfile: Path
    kl: float | None  # from the trained model to the file, in nats a token, if llama.cpp has run it
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]
    notes: tuple[str, ...]  # where the file or the Modelfile differs from the trained model


def export(model: str | PathLike[str], output: str | PathLike[str], **settings: Any) -> ExportResult:
    """Write a model, an adapter or a checkpoint as the GGUF file `output`, with an Ollama Modelfile beside it.

    `settings` are the flags of `burnish export`, such as `quantization`. If llama.cpp is installed and runs the file
    differently from the trained model, this raises and writes nothing.
    """
    args, path = ExportConfig(**settings), Path(user_path(output, "output"))
    if fspath(output).endswith(("/", sep)):
        raise InputError(f"{output} is a folder. Name a file in it, such as {path / 'model.gguf'}.")
    staging.check_output(path)
    stored = _open(model, args)
    processor, loaded = stored.processing_class(), stored.load_on_disk()
    tokenizer, architecture = tokenizer_of(processor), describe(loaded.config)
    set_variables(tokenizer, args.chat_template_kwargs or {})
    if isinstance(loaded, PeftModel):
        check_can_merge(loaded, "burnish export")
    rows, name = embedding_rows(loaded), Path(stored.name).resolve().name
    vocabulary = convert_vocabulary(tokenizer, rows, eos_token_ids(loaded, tokenizer), name)
    instructions, limits = modelfile(path.name, tokenizer, vocabulary)

    verifies = args.verify and programs.is_installed("llama-server")
    with io.report_write_errors(str(path)), staging.scratch_folder(path.parent) as folder:
        predictions = check.predict(loaded, tokenizer, architecture) if verifies else []
        with quietly():
            tensors = convert_tensors(merge_weights(loaded) if isinstance(loaded, PeftModel) else loaded, architecture)
        exporter = _Exporter(folder, architecture, tensors, tokenizer, vocabulary, predictions)
        file = exporter.write(args.quantization)
        kl, differences = exporter.verify(file, args.quantization) if verifies else (None, [])
        (folder / "Modelfile").write_text(instructions, encoding="utf-8", newline="\n")
        written = staging.publish(file, path, folder / "Modelfile")

    notes = (*architecture.notes, *vocabulary.notes, *_fallbacks(tensors, args.quantization), *limits, *differences)
    for note in notes:
        logger.warning(note)
    is_chat = probes.prompts(tokenizer)[0].chat is not None
    checks = tuple(name for name in _CHECKS if tokenizer.chat_template or "prompt" not in name)
    checked = tuple(name for name in checks if verifies and (is_chat or "prompt" not in name))
    if not_checked := tuple(name for name in checks if name not in checked):
        if verifies:
            ending = "because the chat template refuses ordinary chats."
        elif args.verify:
            ending = f"and the KL, because llama-server is not on the PATH. {programs.INSTALL}"
        else:
            ending = "and the KL, because verify is false."
        logger.warning(f"Not checked: {', '.join(not_checked)}, {ending}")
    return ExportResult(path, written, kl, checked, not_checked, notes)


def _open(model: str | PathLike[str], args: ExportConfig) -> StoredModel:
    """Refuse all that can be refused before any weight is read."""
    stored = StoredModel.open(model, args.load_options, args.base_model_name_or_path)
    if stored.is_reward_model:
        raise InputError(f"{stored.name} is a reward model, and only a model that writes text can be exported.")
    describe(stored.config)
    require_package("gguf", "burnish export")
    if _is_k_quant(args.quantization) and not programs.is_installed("llama-quantize"):
        raise InputError(f"{args.quantization} needs llama-quantize on the PATH, unlike q8_0. {programs.INSTALL}")
    return stored


@dataclass
class _Exporter:
    """Writes and checks the files of one export. An unquantized file tells a faulty conversion from rounding."""

    folder: Path
    architecture: Architecture
    tensors: dict[str, LazyTensor]
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    predictions: list[Prediction]  # There are none if nothing is to be run.

    @property
    def precision(self) -> str:
        weights = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        return "f32" if weights <= _MAX_FP32_WEIGHTS else "bf16"

    def write(self, quantization: str) -> Path:
        from burnish.tools.gguf.writer import check_weights, write_file

        name, file, source = self.architecture.name, self.folder / "final", self.folder / "unquantized"
        metadata = {f"{name}.{key}": value for key, value in self.architecture.metadata.items()}
        metadata |= self.vocabulary.metadata
        if _is_k_quant(quantization) or (self.predictions and quantization != self.precision):
            samples = write_file(source, name, metadata, self.tensors, self.precision)
            if self.predictions:
                with programs.serving(source) as server:
                    distance = check.measure(server, self.predictions, self.tokenizer)
                check.check_conversion(distance, self.precision, self.architecture)
        if _is_k_quant(quantization):
            programs.quantize(source, file, quantization)
        else:
            source.unlink(missing_ok=True)
            samples = write_file(file, name, metadata, self.tensors, quantization)
        check_weights(file, samples)
        return file

    def verify(self, file: Path, quantization: str) -> tuple[float, list[str]]:
        """Return the KL of the final file, and notes on differences that do not fail it."""
        with programs.serving(file) as server:
            notes = check.check_prompts(server, self.tokenizer, self.vocabulary)
            notes += check.check_stopping(server, self.tokenizer, self.vocabulary)
            distance = check.measure(server, self.predictions, self.tokenizer)
        if quantization == self.precision:
            check.check_conversion(distance, self.precision, self.architecture)
        return distance.kl, notes


def _is_k_quant(quantization: str) -> bool:
    """Return whether only llama-quantize can write it."""
    return "_k" in quantization


def _fallbacks(tensors: dict[str, LazyTensor], quantization: str) -> list[str]:
    block = 256 if _is_k_quant(quantization) else 32 if quantization.startswith("q") else 1
    widths = [tensor.shape[1] for tensor in tensors.values() if len(tensor.shape) > 1]
    if not (misfits := sum(width % block > 0 for width in widths)):
        return []
    return [
        f"{misfits} of {len(widths)} matrices have rows that are no multiple of {quantization}'s block of {block} "
        "weights, so they fall back to a type with more bits."
    ]
