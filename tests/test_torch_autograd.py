"""examples/torch_autograd.py gives PyTorch's own gradients, on a side stream too."""

import runpy

import pytest
from toolchain import ROOT

torch = pytest.importorskip("torch")
EXAMPLE = runpy.run_path(str(ROOT / "examples/torch_autograd.py"))
conv_silu = EXAMPLE["ConvSilu"].apply


def in_pytorch(x, weight):
    padded = torch.nn.functional.pad(x.mT, (weight.shape[1] - 1, 0))
    return torch.nn.functional.silu((padded.unfold(2, weight.shape[1], 1) * weight[:, None]).sum(3)).mT


def test_it_passes_gradcheck_and_learns_on_the_cpu():
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 6, 3), (3, 4)))
    assert torch.autograd.gradcheck(conv_silu, (x, weight))
    assert EXAMPLE["recover_taps"]("cpu") < 0.01


def test_an_input_that_changed_before_the_backward_pass_is_noticed():
    x = torch.randn(2, 6, 3)
    y = conv_silu(x, torch.randn(3, 4, requires_grad=True))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")
def test_it_keeps_in_order_with_a_busy_side_stream():
    def results(function, x, weight, dy):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        y = function(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), late(dy))

    def late(tensor):
        """A copy that holds NaN until the stream has waited a while."""
        copied = torch.full_like(tensor, torch.nan)
        torch.cuda._sleep(50_000_000)
        return copied.copy_(tensor)

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # The first round compiles, which gives the stream time to drain.
            x, dy = torch.randn(2, 2, 300, 136, device="cuda").bfloat16()
            weight = torch.randn(136, 4, device="cuda")
            got = [tensor.double() for tensor in results(conv_silu, late(x), late(weight), dy)]
            for result, wanted in zip(
                got, results(in_pytorch, x.double(), weight.double(), dy.double()), strict=True
            ):
                assert (result - wanted).abs().max() <= 2**-8 * wanted.abs().max()
