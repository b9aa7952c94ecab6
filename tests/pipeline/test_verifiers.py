"""Each verifier stops a pass that breaks one of its rules. conftest.py runs them in every test."""

import dataclasses

import pytest

import tensorkiln as kiln
from tensorkiln.ir import loops, program
from tensorkiln.ir.expr import Const, Op
from tensorkiln.ir.rewrite import map_bodies
from tensorkiln.pipeline import kernel_passes
from tensorkiln.pipeline.stage_passes import rewriting
from tests.support.compiling import compilation_of, follow_pass
from tests.support.networks import parse, weights


def forget_an_input(compilation):
    compilation.graph = dataclasses.replace(compilation.graph, inputs={})


@rewriting
def mix_types(stored):
    return map_bodies(stored, lambda x: Op("add", (x.body, Const(1, "int32")), x.dtype))


def fuse_backwards(compilation):
    compilation.stages.fused = dict(reversed(compilation.stages.fused.items()))


def transpose_the_output(compilation):
    [output] = compilation.stages.partition.outputs
    compilation.stages.layouts[output] = (1, 0)


def lose_a_group(compilation):
    compilation.stages.groups = compilation.stages.groups[1:]


def repeat_a_group(compilation):
    compilation.stages.groups = [*compilation.stages.groups] * 2


def call_backwards(compilation):
    compilation.plan = dataclasses.replace(compilation.plan, steps=compilation.plan.steps[::-1])


def reorder_behind_the_trace(compilation):
    call = compilation.scheduled[compilation.target].steps[0]
    call.kernel.schedule.stages[-1].loops.reverse()


def with_functions(change):
    def fault(compilation):
        plan = compilation.lowered[compilation.target]
        compilation.lowered[compilation.target] = plan.mapped(
            lambda call: dataclasses.replace(call, function=change(call.function))
        )

    return fault


def without(kind):
    def fault(compilation):
        old = compilation.programs[compilation.target]
        kept = tuple(x for x in old.instructions if not isinstance(x, kind))
        compilation.programs[compilation.target] = dataclasses.replace(old, instructions=kept)

    return fault


def numeric_condition(function):
    body = loops.If(Const(1, "int32"), function.body, loops.NOTHING)
    return dataclasses.replace(function, body=body)


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("fold_batch_norms", forget_an_input, '"x" is read, but is not among the inputs'),
        ("hoist_operands", mix_types, "operands of add must be of type float32"),
        ("fuse", fuse_backwards, "which is not computed before it"),
        ("choose_layouts", transpose_the_output, "is not row-major"),
        ("group_stages", lose_a_group, "which is not computed before it"),
        ("chain_groups", repeat_a_group, "is in two groups"),
        ("cut_kernels", call_backwards, "a kernel reads"),
        ("schedule", reorder_behind_the_trace, "gives other loops"),
        ("lower", with_functions(numeric_condition), "the condition must be of type bool"),
        (
            "lower",
            with_functions(lambda x: dataclasses.replace(x, variables=())),
            "does not take all its variables",
        ),
        ("assemble", without(program.Bind), "before it is bound"),
        ("assemble", without(program.ReserveArena), "uses the arena too early"),
        ("assemble", without(program.MakeOutput), "an output that has no memory"),
    ],
)
def test_a_broken_rule_is_the_fault_of_its_pass(name, fault, message, monkeypatch):
    text = "(float[n, 40] x) => (y) { product = MatMul(x, w) y = Softmax(product) }"
    follow_pass(monkeypatch, name, fault)
    with pytest.raises(kiln.InternalError, match=f'pass "{name}" failed .* verifier .*{message}'):
        compilation_of(parse(text, **weights(w=(40, 48)))).run()


def test_a_job_verifies_the_loops_that_no_hook_sees(monkeypatch):
    def without_variables(*arguments, lower=kernel_passes.lower_schedule):
        lowered = lower(*arguments)
        function = dataclasses.replace(lowered.function, variables=())
        return dataclasses.replace(lowered, function=function)

    monkeypatch.setattr(kernel_passes, "lower_schedule", without_variables)
    with pytest.raises(kiln.InternalError, match=r'"lower" failed .* verifier .* its variables'):
        kiln.compile(parse("(float[n] x) => (y) { y = Neg(x) }"))
