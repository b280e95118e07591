"""Writes a GGUF file a tensor at a time, and reads it back. Only this module imports the optional `gguf` package."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from burnish.tools.gguf.tensors import LazyTensor
from burnish.utils import RunError

Samples = dict[str, np.ndarray]  # some rows of each tensor, before quantization
_SAMPLED_ROWS = 16


def write_file(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor], quantization: str
) -> Samples:
    """Write the matrices in any type but a K-quant, and the vectors in f32."""
    file_type = gguf.LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"]
    types = {name: _tensor_type(name, tensor.shape, quantization) for name, tensor in tensors.items()}
    samples = {}
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, tensor in tensors.items():
            size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, types[name])))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            values = tensor.read().numpy()
            samples[name] = _sample(values).copy()
            with np.errstate(all="ignore"):  # `check_weights` reports what does not fit.
                writer.write_tensor_data(gguf.quantize(values, types[name]))
    return samples


def _tensor_type(name: str, shape: tuple[int, ...], quantization: str) -> gguf.GGMLQuantizationType:
    if quantization.startswith("q") and not name.startswith("blk."):
        quantization = "q8_0"  # The errors of the head go straight into the logits.
    kind = gguf.GGMLQuantizationType[quantization.upper() if len(shape) > 1 else "F32"]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _sample(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 1 else values[:: max(len(values) // _SAMPLED_ROWS, 1)]


def check_weights(path: Path, samples: Samples) -> None:
    """Raise unless the sampled rows are in the file, with no more error than their number of bits explains."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, expected in samples.items():
        if (tensor := stored.get(name)) is None:
            raise RunError(f"The quantized file lacks {name}, so nothing was exported.")
        found = gguf.dequantize(np.ascontiguousarray(_sample(tensor.data)), tensor.tensor_type)
        bits = min(8 * tensor.n_bytes / tensor.n_elements, 8)
        # Rounding costs about 2 / 2**bits of a row's norm, and more if it has outliers or values near zero.
        allowed = min(8 / 2**bits, 0.7) * np.linalg.norm(expected) + 1e-5 * expected.size**0.5
        if not np.linalg.norm(found - expected) <= allowed:
            problem = f"{name} is not the trained weight after quantization to {tensor.tensor_type.name}"
            raise RunError(f"{problem}, so nothing was exported. Try another quantization.")
