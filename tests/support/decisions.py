"""The choices that the automatic scheduler offers to the tuner."""

from tensorkiln.api.models import Recipe
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.options.choices import Decisions
from tensorkiln.pipeline import kernels as pipeline
from tensorkiln.pipeline.graphs import plan_graph
from tensorkiln.target.machines import resolve


def decisions_of(model, shapes=None, tuned=(), level=None):
    target, decisions = resolve(level), Decisions(tuned)
    _, plan = plan_graph(Recipe(Source(model), None, [target]).graph(shapes), (), target, decisions)
    pipeline.lower_automatically(plan, target, decisions=decisions)
    return decisions
