"""Gathers what a library needs of each delegated part: its calls, and its code for the CPU."""

import dataclasses
import hashlib
import math
from collections.abc import Hashable, Sequence

import numpy as np

from tensorkiln.codegen.export.delegation.attachment import Attachment
from tensorkiln.errors import UnsupportedError, quoted
from tensorkiln.runtime import abi, container
from tensorkiln.runtime.artifact import Artifact, ErrorSite, IsaVariant
from tensorkiln.runtime.delegates.interface import BUILT_IN, Operand, Part, is_built_in, place_of
from tensorkiln.runtime.delegates.neuron import recording
from tensorkiln.runtime.delegates.neuron.delegate import NeuronDelegate
from tensorkiln.runtime.image import Image
from tensorkiln.runtime.os import systems

_SYSTEMS = (systems.LINUX, systems.ANDROID)


def refuse_unfit_delegate(artifact: Artifact) -> None:
    if (delegation := artifact.delegation) is None:
        return
    delegate, name = delegation.delegate, quoted(delegation.name)
    if delegation.name not in BUILT_IN or (delegate and not is_built_in(delegate)):
        raise UnsupportedError(
            f"cannot export a model that uses the delegate {name}, which is written in Python;"
            ' export its ONNX file for the CPU or with the delegate "neuron", or use kiln.load'
        )
    if not isinstance(artifact.pool_code, Image):
        raise UnsupportedError(
            f"cannot export a file of format {artifact.version} that uses the delegate {name};"
            " export its ONNX file with --delegate, or use kiln.load"
        )
    refuse_system_without_neuron(artifact.system)


def refuse_system_without_neuron(system: str) -> None:
    if system not in _SYSTEMS:
        raise UnsupportedError(
            f"Neuron exists only on {' and '.join(_SYSTEMS)}, not on {system}; give one of those to"
            " --system, or leave out the delegate"
        )


def part_symbol(part: int, variant: int) -> str:
    """What a variant's code calls. So the part knows which variant of its fallback runs here."""
    return f"kiln.part.{part}.{variant}"


@dataclasses.dataclass(frozen=True)
class ExportedPart:
    """`offsets` says where its data lies in the attachment, by the fields of `layouts.PLAN`."""

    name: str
    nodes: tuple[str, ...]
    operation_count: int
    offsets: dict[str, int]
    fallback: Artifact


class ExportedParts:
    """The parts of all a model's programs, each once. `artifact` is the model that calls them."""

    def __init__(self, artifact: Artifact) -> None:
        assert artifact.delegation is not None
        delegate = artifact.delegation.instance()
        assert isinstance(delegate, NeuronDelegate)
        self.delegate, self.attachment = delegate, Attachment()
        self.parts: list[ExportedPart] = []
        self._numbers: dict[Hashable, int] = {}
        self.use_cache = self.attachment.add_calls(recording.USE_CACHE, "compiling with no cache: ")
        self.compile = self.attachment.add_calls(recording.COMPILE)
        first = self._calling_parts(artifact)
        general = artifact.general and self._calling_parts(artifact.general)
        externs = (x for each in (first, *self.fallbacks()) for x in each.externs)
        self.artifact = dataclasses.replace(
            first, general=general, externs=tuple(dict.fromkeys(externs))
        )

    def fallbacks(self) -> list[Artifact]:
        return [part.fallback for part in self.parts]

    def fallback_images(self) -> list[Image]:
        return [_image(variant) for fallback in self.fallbacks() for variant in fallback.variants]

    def _calling_parts(self, program: Artifact) -> Artifact:
        assert program.delegation is not None
        numbers = list(map(self._number, program.delegation.parts))
        variants = (self._calling(x, n, numbers) for n, x in enumerate(program.variants))
        return dataclasses.replace(program, variants=tuple(variants))

    def _calling(self, variant: IsaVariant, position: int, numbers: Sequence[int]) -> IsaVariant:
        """The variant with its imports renamed. Its messages no longer name the old ones."""
        image = _image(variant)
        functions = dict(zip(map(abi.part_function, range(len(numbers))), numbers))
        symbols = {abi.extern_symbol(x): part_symbol(n, position) for x, n in functions.items()}
        imports = tuple(symbols.get(name, name) for name in image.imports)
        failures = set(map(ErrorSite.of_function, functions))
        sites = (dataclasses.replace(x, message="") if x in failures else x for x in variant.sites)
        fallbacks = (self.parts[number].fallback.variants[position] for number in numbers)
        return dataclasses.replace(
            variant,
            code=dataclasses.replace(image, imports=imports),
            sites=tuple(sites),
            uses_tiles=any(x.uses_tiles for x in (variant, *fallbacks)),
        )

    def _number(self, part: Part) -> int:
        network = self.delegate.record(part.subgraph)
        token = network.cache_token()
        key = token, part.subgraph.nodes, hashlib.sha256(part.fallback.data).digest()
        if key not in self._numbers:
            self._numbers[key] = len(self.parts)
            self.parts.append(self._exported(part, network, token))
        return self._numbers[key]

    def _exported(self, part: Part, network: recording.Recording, token: bytes) -> ExportedPart:
        attachment, subgraph, number = self.attachment, part.subgraph, len(self.parts)
        fallback = container.from_memory(part.fallback, "the CPU code of a delegated part")
        sizes = (tuple(map(_byte_count, side)) for side in (subgraph.inputs, subgraph.outputs))
        offsets = {
            "restoration": 0,
            "definition": attachment.add_calls(network.definition),
            "beginning": attachment.add_calls(network.beginning),
            "execution": attachment.add_calls(recording.execution(*sizes)),
            "token": attachment.add(token),
            "operations": attachment.add_texts(network.operations),
            "advice": attachment.add_text(network.advice),
            "weights": attachment.add(fallback.weights.data),
        }
        if compiled := self.delegate.compiled_network(part.stored or b""):
            context = "the stored network cannot be restored: "
            offsets["restoration"] = attachment.add_calls(recording.restoration(compiled), context)
        variants = tuple(_with_suffix(x, f".part{number}") for x in fallback.variants)
        return ExportedPart(
            place_of(self.delegate.name, number),
            subgraph.nodes,
            len(network.operations),
            offsets,
            dataclasses.replace(fallback, variants=variants),
        )


def _image(variant: IsaVariant) -> Image:
    assert isinstance(variant.code, Image)
    return variant.code


def _byte_count(operand: Operand) -> int:
    return math.prod(operand.shape) * np.dtype(operand.dtype).itemsize


def _with_suffix(variant: IsaVariant, suffix: str) -> IsaVariant:
    """A fallback's variant, under a name of its own. Its messages leave out its fixed sizes."""
    image = _image(variant)
    offset = dict(image.exports)[variant.entry_symbol]
    exports = ((abi.entry_symbol(variant.target, suffix), offset),)
    sites = tuple(dataclasses.replace(site, sizes=()) for site in variant.sites)
    code = dataclasses.replace(image, exports=exports)
    return dataclasses.replace(variant, code=code, sites=sites, suffix=suffix)
