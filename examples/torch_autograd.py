"""A cuspear op and its pullback as a torch.autograd.Function, trained by PyTorch on a side stream.

Tensors cross by DLPack, without a copy. Needs PyTorch; without a GPU it runs on the CPU.
"""

import contextlib

import torch

import cuspear as cs


def on_torchs_stream(tensor):
    """cuspear's work then stays in order with PyTorch's, and nothing has to synchronise."""
    return cs.stream(torch.cuda.current_stream(tensor.device)) if tensor.is_cuda else contextlib.nullcontext()


class ConvSilu(torch.autograd.Function):
    """silu(causal convolution) of x [B,T,C] with weight [C,W]. On the CPU, DLPack has no bfloat16."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        with on_torchs_stream(x):
            y, ctx.pullback = cs.causal_conv1d_vjp(x.detach(), weight.detach(), activation="silu")
            return torch.from_dlpack(y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        # The pullback holds x and weight by reference. This raises if either was changed in place since.
        _, weight = ctx.saved_tensors
        with on_torchs_stream(dy):
            gradients = ctx.pullback(dy.detach())
            return torch.from_dlpack(gradients.x), torch.from_dlpack(gradients.weight).to(weight.dtype)


def recover_taps(device):
    """Learn a convolution's weights from its inputs and outputs."""
    torch.manual_seed(0)
    x, taps = torch.randn(4, 256, 32, device=device), torch.randn(32, 4, device=device) / 2
    target = ConvSilu.apply(x, taps)
    weight = torch.zeros_like(taps, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(ConvSilu.apply(x, weight), target).backward()
        optimizer.step()
    return (weight - taps).abs().max().item()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        print(f"On {device}, the learned weights are off by at most {recover_taps(device):.1e}")
