"""A matrix product in the one form that the GEMM kernels take."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cuspear.dtypes import F32, I8, I32, DType
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor
from cuspear.runtime.tensor_map import can_map

ACTIVATION_TYPES = {
    None: "Identity",
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "quick_gelu": "QuickGelu",
    "silu": "Silu",
    "sigmoid": "Sigmoid",
}


@dataclass(frozen=True)
class Product:
    """out = activation(alpha * (a @ b.T + bias)) + beta * addend; see cuda_src/gemm/epilogue.cuh.

    The matrices share their leading axes, through strides of 0 if need be. Kernels take exactly two.
    """

    out: Tensor  # [..., M, N]
    a: Tensor  # [..., M, K]
    b: Tensor  # [..., N, K]; 2N if gated, and then with no batch.
    addend: Tensor | None = None  # Shaped like out.
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    gated: bool = False
    tf32: bool = False

    @property
    def sum_type(self) -> DType:
        return I32 if self.a.dtype == I8 else F32

    @property
    def uses_tensor_cores(self) -> bool:
        return self.a.dtype != F32 or self.tf32

    @property
    def batch(self) -> int:
        return math.prod(self.a.shape[:-2])

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @cached_property
    def stores_by_tma(self) -> bool:
        """Whether Hopper can. TMA clips a row only at a multiple of 16 bytes."""
        return can_map(self.out) and self.out.shape[-1] * self.out.dtype.itemsize % VECTOR_BYTES == 0

    def matrices(self) -> dict[str, Tensor]:
        named = {"out": self.out, "a": self.a, "b": self.b, "addend": self.addend}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def with_matrices(self, matrices: dict[str, Any]) -> "Product":
        return replace(self, **matrices)

    def swapped(self) -> "Product":
        """The transposed product, b @ a.T, into the same memory. Any bias then follows its rows."""
        addend = self.addend and self.addend.swapaxes()
        return replace(self, out=self.out.swapaxes(), a=self.b, b=self.a, addend=addend)

    def run(self, most: int) -> int:
        """How many neighbouring columns of out and addend one access can reach, up to `most`."""
        widths = [tensor.vector_width() for tensor in (self.out, self.addend) if tensor is not None]
        return math.gcd(most, self.out.shape[-1], *widths)

    def epilogue_options(self, most_run: int) -> dict[str, Any]:
        return {
            "Sum": self.sum_type,
            "Out": self.out.dtype,
            "Bias": self._bias.dtype,
            "Addend": self._addend.dtype,
            "Activation": ACTIVATION_TYPES[self.activation],
            "kHasBias": self.bias is not None,
            "kHasAddend": self.addend is not None,
            "kGated": self.gated,
            "kRun": self.run(most_run),
        }

    def epilogue_fields(self) -> dict[str, Any]:
        scalar = int if self.sum_type == I32 else float
        m, n = self.out.shape[-2:]
        arrays = {"out": self.out, "addend": self._addend, "bias": self._bias}
        return {**arrays, "alpha": scalar(self.alpha), "beta": scalar(self.beta), "m": m, "n": n}

    @property
    def _addend(self) -> Tensor:
        return self.addend or Tensor.absent(4, self.sum_type)

    @property
    def _bias(self) -> Tensor:
        return self.bias or Tensor.absent(1, self.sum_type)


def is_transposed(operand: Tensor) -> bool:
    """Whether M or N, and not K, is the operand's contiguous axis."""
    return operand.strides[-2] == 1 and operand.strides[-1] != 1


def as_stored(operand: Tensor) -> Tensor:
    """The operand with its contiguous axis last."""
    return operand.swapaxes() if is_transposed(operand) else operand


def without_repeats(operand: Tensor) -> Tensor:
    """The operand with each broadcast batch axis cut to length 1."""
    if operand.shape[:-2] == (1, 1):
        return operand
    return operand[tuple(slice(None) if step else slice(1) for step in operand.strides[:-2])]
