"""`torch.compile(model, backend="tensorkiln")`, for inference."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tensorkiln.api.models import compile
from tensorkiln.errors import Error, InputError, UnsupportedError, quoted
from tensorkiln.frontend.torch.exported import first_cause
from tensorkiln.interop.pytorch.tensors import require_cpu, to_torch
from tensorkiln.runtime.model import Model

_OPTIONS = ("freeze", "threads")
_KEPT_MODELS = 8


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
        self._models: dict[Hashable, tuple[Model, list[Any]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            return _Inference.apply(self._run, *arguments)
        return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        arguments = [
            _Number(x.item()) if n in self._wrapped else x for n, x in enumerate(arguments)
        ]
        weights = [arguments[n] for n in self._frozen]
        key = (
            tuple(arguments[n] for n in self._numbers),
            tuple((x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights),
        )
        fed = [arguments[n] for n in self._fed]
        model, _ = self._models.get(key) or (None, None)
        if model is None or not _fits(model, fed):
            # The weights are kept too, so that no others can take their addresses.
            model = self._compile(arguments)
            self._models = dict([*self._models.items(), (key, (model, weights))][-_KEPT_MODELS:])
        results = model.run(dict(zip((x.name for x in model.inputs), fed))).values()
        return tuple(
            to_torch(x) if is_tensor else x.item()
            for x, is_tensor in zip(results, self._is_tensor, strict=True)
        )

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
        return compile(program, threads=self._threads)


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _fits(model: Model, tensors: Sequence[torch.Tensor]) -> bool:
    """Exporting may have fixed a size that dynamo left dynamic."""
    sizes = (pair for info, x in zip(model.inputs, tensors) for pair in zip(info.shape, x.shape))
    return all(isinstance(own, str) or own == given for own, given in sizes)
