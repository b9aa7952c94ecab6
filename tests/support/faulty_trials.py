"""Trials whose candidates misbehave inside the worker, and a model small enough to tune quickly."""

import ctypes
import dataclasses
import time

from tensorkiln.schedule.auto import scheduler
from tensorkiln.tools.tuning import trials
from tests.support.networks import parse, weights


def dense(rows=96, name="x"):
    text = f"""(float[{rows},128] {name}) => (float[{rows},96] y) {{
        product = MatMul({name}, w)
        y = Relu(product)
    }}"""
    return parse(text, **weights(w=(128, 96)))


@dataclasses.dataclass(frozen=True)
class Faulty(trials.Trial):
    fault: str = ""

    def run(self):
        if self.fault == "crashed":
            ctypes.string_at(0)
        if self.fault == "hung":
            time.sleep(600)
        if self.fault != "wrong":
            return super().run()
        # Once the default's result is known, the scheduler begins to lose the last term.
        trials.harness_for(self.workload).incumbent(self.incumbent)
        right = scheduler.schedule_gemm

        def short(stage, context, match):
            from tensorkiln.ir import index, scalar
            from tensorkiln.ir.expr import Reduce

            right(stage, context, match)
            old, k = stage.reduction, stage.reduction.over[0]
            term = scalar.op("select", index.less(k, 127), *old.values, *old.combiner.identities)
            stage.reduction = Reduce(old.combiner, (term,), old.over, 0)

        scheduler.schedule_gemm = short
        try:
            return super().run()
        finally:
            scheduler.schedule_gemm = right
