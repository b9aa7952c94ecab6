"""A converter for each ONNX operator. Importing a module registers its converters."""

from tensorkiln.frontend.converters import (
    creation,
    elementwise,
    movement,
    normalization,
    products,
    reduction,
    windows,
)

__all__ = [
    "creation",
    "elementwise",
    "movement",
    "normalization",
    "products",
    "reduction",
    "windows",
]
