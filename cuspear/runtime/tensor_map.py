"""Tensor maps: the descriptors through which Hopper's copy engine (TMA) reads and writes boxes."""

from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import Shape
from cuspear.runtime import libraries
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

# CUtensorMapDataType by item size. Copies move raw bits, so unsigned integers serve every type.
_RAW_TYPES = {1: 0, 2: 1, 4: 2}
_ROUNDING_TF32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2


def can_map(tensor: Tensor) -> bool:
    """Whether TMA can address `tensor`: an aligned, contiguous last axis and positive outer strides."""
    outer = zip(tensor.shape[:-1], tensor.strides[:-1], strict=True)
    return tensor.is_vectorized() and all(step > 0 for n, step in outer if n > 1)


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that moves boxes of `tensor`. Past an edge, loads give zeros; stores clip.

    A store clips the last axis only at the next 16 bytes.
    """

    tensor: Tensor
    box: Shape  # In the tensor's axis order.
    swizzle: int = 128  # The width in bytes of the swizzle pattern in shared memory; 0 for none.
    round_to_tf32: bool = False

    @property
    def data_type(self) -> int:
        return _ROUNDING_TF32 if self.round_to_tf32 else _RAW_TYPES[self.tensor.dtype.itemsize]

    @property
    def outer_byte_strides(self) -> list[int]:
        """Innermost first, as the driver takes them."""
        steps = self.tensor.strides[-2::-1]
        return [step * self.tensor.dtype.itemsize or VECTOR_BYTES for step in steps]

    def encode(self, address: int) -> Any:
        """The driver's descriptor for this map with the tensor's first element at `address`."""
        driver = libraries.driver()
        return libraries.checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType(self.data_type),
                self.tensor.ndim,
                address,
                [driver.cuuint64_t(n) for n in reversed(self.tensor.shape)],
                [driver.cuuint64_t(step) for step in self.outer_byte_strides],
                [driver.cuuint32_t(n) for n in reversed(self.box)],
                [driver.cuuint32_t(1)] * self.tensor.ndim,
                driver.CUtensorMapInterleave(0),
                driver.CUtensorMapSwizzle(_SWIZZLES[self.swizzle]),
                driver.CUtensorMapL2promotion(_L2_PROMOTION_128B),
                driver.CUtensorMapFloatOOBfill(0),
            )
        )
