"""A converter for each ONNX operator. Importing a module registers its converters."""

from tensorkiln.frontend.converters import (
    attention,
    creation,
    elementwise,
    movement,
    normalization,
    products,
    reduction,
    resize,
    windows,
)

__all__ = [
    "attention",
    "creation",
    "elementwise",
    "movement",
    "normalization",
    "products",
    "reduction",
    "resize",
    "windows",
]
