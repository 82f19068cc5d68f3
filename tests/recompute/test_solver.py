import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt.cost import passes
from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.devices.rates import CPU
from jaxckpt.ir.program import trace
from jaxckpt.ir.schedule import RematSegment
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.solver import SolverStage, StageChoice, solve
from tests import zoo


def random_stages(rng, count):
    def choice(i):
        held = int(rng.integers(1, 40))
        return StageChoice(
            held,
            held + int(rng.integers(30)),
            float(rng.integers(1, 20)),
            (RematSegment(i, i + 1),),
        )

    return [
        SolverStage(
            i,
            i + 1,
            [choice(i) for _ in range(rng.integers(1, 4))],
            [choice(i)],
            float(rng.integers(1, 5)),
            [(i - 1, int(rng.integers(1, 9))), (int(rng.integers(-1, i)), int(rng.integers(3)))],
        )
        for i in range(count)
    ]


def every_plan(stages, first=0):
    """The peak and time of every plan, by enumeration."""
    if first == len(stages):
        yield 0, 0.0
        return
    for end in range(first + 1, max(len(stages), first + 2)):
        group = stages[first:end]
        options = [stage.choices for stage in group[:-1]]
        options.append(group[-1].closing if len(group) > 1 else group[-1].choices)
        for chosen in itertools.product(*options):
            peak = max(sum(c.held for c in chosen[:i]) + c.peak for i, c in enumerate(chosen))
            seconds = sum(c.seconds for c in chosen) + sum(x.forward_seconds for x in group[:-1])
            inputs = sum(size for x in group for maker, size in x.entering if maker < first)
            held = inputs if len(group) > 1 else chosen[0].held
            for later_peak, later_seconds in every_plan(stages, end):
                yield max(peak, held + later_peak), seconds + later_seconds


@pytest.mark.parametrize("seed", range(20))
def test_the_chain_against_brute_force(seed):
    stages = random_stages(np.random.default_rng(seed), 2 + seed % 5)
    front, plans = solve(stages), set(every_plan(stages))
    assert front.fastest_within(min(plans)[0] - 1) is None
    for budget in {peak for peak, _ in plans}:
        best = min(seconds for peak, seconds in plans if peak <= budget)
        assert front.seconds[front.fastest_within(budget)] == pytest.approx(best)


def test_a_long_chain_stays_near_the_optimum():
    lean, plain = StageChoice(1, 1, 3.0, ()), StageChoice(11, 11, 2.0, ())
    front = solve(
        [SolverStage(i, i + 1, [lean, plain], [lean], 50.0, [(i - 1, 1)]) for i in range(600)]
    )
    for kept in (0, 150, 300, 599):
        seconds = front.seconds[front.fastest_within(600 + 10 * kept)]
        assert seconds == pytest.approx(1800 - kept, rel=0.01)


def analysis_of(loss, *args):
    leaves, treedef = jax.tree.flatten(args)
    return Analysis(trace(lambda *xs: [loss(*treedef.unflatten(xs))], *leaves), CPU)


def attention_layers(weights, x):
    for i, (q, k, v) in enumerate(weights):
        with jax.named_scope(f"layer_{i}"):
            h = jax.nn.standardize(x)
            x += jax.nn.softmax((h @ q) @ (h @ k).T) @ jax.nn.gelu(h @ v)
    return jnp.mean(x**2)


ATTENTION = (attention_layers, [[jnp.zeros((128, 128))] * 3] * 6, jnp.zeros((256, 128)))


@pytest.mark.parametrize(
    "case", [ATTENTION, (zoo.scanned_mlp, zoo.stacked(zoo.mlp_weights(9)), jnp.zeros((64, 16)))]
)
def test_each_schedule_costs_what_the_solver_says(case):
    analysis = analysis_of(*case)
    front = analysis.front
    for index in range(0, len(front), max(len(front) // 12, 1)):
        schedule = front.schedule(index)
        cost = estimate_cost(analysis.chain(schedule), schedule)
        assert cost.peak == front.peaks[index]
        assert cost.seconds == pytest.approx(front.seconds[index], rel=1e-6)


def test_the_choice_of_tensors_against_brute_force():
    work = max(
        (s.content.passes for s in analysis_of(*ATTENTION).chain().stages),
        key=lambda w: len(w.keepable),
    )
    tensors = [i for i in work.keepable if work.kept_bytes({work.keepable[i]})]
    assert len(tensors) > passes._EXHAUSTIVE
    sets = (c for n in range(len(tensors) + 1) for c in itertools.combinations(tensors, n))
    for cost in map(work.keeping, sets):
        found = min(other.seconds for _, other in work.choices if other.held <= cost.held)
        assert found <= cost.seconds * 1.01


def test_identical_layers_share_one_description():
    loss, weights, x = ATTENTION
    few, many = (analysis_of(loss, weights[:1] * n, x).chain() for n in (4, 40))
    assert len(many.stages) > 5 * len(few.stages)
    assert {s.content.passes for s in many.stages} == {s.content.passes for s in few.stages}
