"""The machine's matrix throughput, which limits every workload."""

from worker import synchronized_time


def measure_ceiling(folder, tick, size=None):
    """The operations a second of the fastest of some square products, in burnish's compute precision."""
    import torch

    from burnish.utils.hardware import compute_dtype, find_device

    device = find_device()
    size = size or (2048 if device.type == "cpu" else 8192)
    matrix = torch.randn(size, size, device=device, dtype=compute_dtype(device, None, False))
    times = []
    for _ in range(12 if device.type == "cpu" else 50):  # An idle card takes a while to raise its clock.
        started = synchronized_time()
        matrix @ matrix
        times.append(synchronized_time() - started)
    return {"ceiling": 2 * size**3 / min(times)}
