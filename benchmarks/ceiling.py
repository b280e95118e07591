"""Print the operations a second that matrix products reach in burnish's compute precision."""

import time

import torch

from burnish.utils.hardware import compute_dtype, find_device

device = find_device()
size = 2048 if device.type == "cpu" else 8192
matrix = torch.randn(size, size, device=device, dtype=compute_dtype(device, None, False))
times = []
for _ in range(12):
    started = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    times.append(time.perf_counter() - started)
print(2 * size**3 / min(times))
