"""burnish.memory in a training loop of your own: the same losses, in less memory."""

import torch
from torch import nn

from burnish.memory import OffloadActivations, checkpointing

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(8)]
model = nn.Sequential(*layers, nn.Linear(128, 128))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
offloading = OffloadActivations(model=model)  # made once, so that its buffers are reused

for step in range(1, 6):
    inputs = torch.randn(4, 256, 128)
    with offloading, checkpointing(layers):
        loss = (model(inputs) - inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}, {offloading.offloaded_bytes / 1e6:.1f} MB offloaded so far")
