"""The optimizer step's kernels, and what a step may not do on an accelerator."""

import torch
from bitsandbytes.nn import Params4bit

from burnish.utils.modules import cast_temporarily


def test_a_4_bit_weight_that_is_packed_into_floats_is_never_cast():
    torch.manual_seed(0)
    packed = Params4bit(torch.randn(64, 64), requires_grad=False, quant_storage=torch.float16).to("cpu")
    norm = torch.nn.Parameter(torch.ones(4))
    with cast_temporarily([packed, norm], torch.bfloat16):
        assert (packed.dtype, packed.numel(), norm.dtype) == (torch.float16, 64 * 64 // 4, torch.bfloat16)
