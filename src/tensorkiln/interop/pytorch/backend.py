"""`torch.compile(model, backend="tensorkiln")`, for inference."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensorkiln.api.models import as_source
from tensorkiln.errors import Error, InputError, UnsupportedError, quoted
from tensorkiln.frontend.torch.exported import first_cause
from tensorkiln.interop.pytorch.tensors import require_cpu, to_torch
from tensorkiln.options import Options
from tensorkiln.runtime.model import Model, thread_count
from tensorkiln.specialize.recipe import Recipe
from tensorkiln.specialize.specializer import Specializer
from tensorkiln.specialize.table import ProgramTable
from tensorkiln.specialize.weights import WeightStore
from tensorkiln.target.machines import resolve_variants

_OPTIONS = ("freeze", "threads")


def compile_graph(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(
            f"there is no option {quoted(unknown[0])}; the options are {', '.join(_OPTIONS)}"
        )
    require_cpu(examples, 'the backend "tensorkiln"', "kiln.compile on an exported program")
    return _CompiledGraph(graph, examples, **options)


class _Inference(torch.autograd.Function):
    """Makes a backward pass an error, where plain results would silently have no gradient."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return run(arguments)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        raise UnsupportedError(
            'the backend "tensorkiln" is for inference; to train, use another, and kiln.torch_op'
        )


@dataclasses.dataclass(frozen=True)
class _Number:
    value: float

    def item(self) -> float:
        return self.value


class _CompiledGraph:
    """Dynamo passes the weights as arguments. With `freeze`, they are compiled in."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[Any],
        freeze: bool = False,
        threads: int | None = None,
    ) -> None:
        self._graph, self._threads = graph, threads
        places = [node for node in graph.graph.nodes if node.op == "placeholder"]
        traced = [node.meta.get("example_value", x) for node, x in zip(places, examples)]
        # Dynamo wraps a float that may vary in a tensor. Here it is fixed, like any other number.
        self._wrapped = [
            n for n, x in enumerate(places) if {str(user.target) for user in x.users} == {"item"}
        ]
        tensors = [
            n
            for n, x in enumerate(traced)
            if isinstance(x, torch.Tensor) and n not in self._wrapped
        ]
        self._frozen = [n for n in tensors if freeze and _is_weight(examples[n])]
        self._fed = [n for n in tensors if n not in self._frozen]
        self._dynamic_axes = {
            n: [axis for axis, size in enumerate(traced[n].shape) if isinstance(size, torch.SymInt)]
            for n in self._fed
        }
        axes = {
            str(traced[n].shape[a]): (n, a) for n, own in self._dynamic_axes.items() for a in own
        }
        # Dynamo also passes each symbolic size as a number.
        self._sizes = {
            n: axes[str(x)]
            for n, x in enumerate(traced)
            if isinstance(x, torch.SymInt) and str(x) in axes
        }
        self._numbers = [n for n in range(len(traced)) if n not in tensors and n not in self._sizes]
        [last] = (node for node in graph.graph.nodes if node.op == "output")
        self._is_tensor = [
            isinstance(getattr(x, "meta", {}).get("example_value"), torch.Tensor)
            for x in last.args[0]
        ]
        self._table, self._store = ProgramTable(), WeightStore()
        # Exporting may fix a size that dynamo left dynamic. These (input, axis) are in the key.
        self._fixed: tuple[tuple[int, int], ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            return _Inference.apply(self._run, *arguments)
        return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        arguments = [
            _Number(x.item()) if n in self._wrapped else x for n, x in enumerate(arguments)
        ]
        fed = [arguments[n] for n in self._fed]
        model = self._model(arguments, fed)
        while unfit := _unfit_axes(model, fed):
            if set(unfit) <= set(self._fixed):
                break  # the model says what is wrong
            self._fixed = tuple(dict.fromkeys([*self._fixed, *unfit]))
            model = self._model(arguments, fed)
        results = model.run(dict(zip((x.name for x in model.inputs), fed))).values()
        return tuple(
            to_torch(x) if is_tensor else x.item()
            for x, is_tensor in zip(results, self._is_tensor, strict=True)
        )

    def _model(self, arguments: Sequence[Any], fed: Sequence[torch.Tensor]) -> Model:
        weights = [arguments[n] for n in self._frozen]
        key = (
            tuple(arguments[n] for n in self._numbers),
            tuple((x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights),
            tuple(fed[position].shape[axis] for position, axis in self._fixed),
        )

        def compile() -> tuple[tuple[Model, list[Any]], int]:
            # The weights are kept too, so that no others can take their addresses.
            return (self._compile(arguments), weights), sum(x.nbytes for x in weights)

        return self._table.get(key, compile)[0]

    def _compile(self, arguments: Sequence[Any]) -> Model:
        owner = self

        class Fed(torch.nn.Module):
            def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
                values = dict(enumerate(arguments)) | dict(zip(owner._fed, tensors))
                values |= {n: getattr(self, f"weight{n}") for n in owner._frozen}
                values |= {n: values[at].shape[axis] for n, (at, axis) in owner._sizes.items()}
                return self.graph(*values.values())

        module = Fed()
        module.graph = self._graph
        for n in self._frozen:
            module.register_buffer(f"weight{n}", arguments[n].detach())
        fed = [arguments[n].detach() for n in self._fed]
        dynamic_sizes = [
            dict.fromkeys(self._dynamic_axes[n], torch.export.Dim.AUTO) for n in self._fed
        ]
        try:
            with torch.no_grad():
                program = torch.export.export(module, (fed,), dynamic_shapes=(dynamic_sizes,))
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"torch cannot export the graph: {first_cause(error)}"
            ) from error
        recipe = Recipe(as_source(program), None, resolve_variants(None), Options(relocatable=True))
        return Specializer(recipe, thread_count(self._threads), self._store).open()


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _unfit_axes(model: Model, tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [
        (position, axis)
        for position, (info, tensor) in enumerate(zip(model.inputs, tensors))
        for axis, (own, given) in enumerate(zip(info.shape, tensor.shape))
        if not isinstance(own, str) and own != given
    ]
