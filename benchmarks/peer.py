"""The training step that a careful user writes by hand, with baseline recomputation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.models import BASELINES, Baseline, Case
from jaxckpt.problem.xla_options import compiler_options

OPTIMIZER = optax.adamw(1e-4)


def peak_of(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes


def settings(case: Case, variables: Any) -> Iterator[tuple[Baseline, int]]:
    """Each baseline policy, with each power-of-two microbatch that leaves the result unchanged."""
    sizes = [case.batch_size]
    while sizes[-1] % 2 == 0 and "batch_stats" not in variables:
        sizes.append(sizes[-1] // 2)
    return ((baseline, size) for baseline in BASELINES for size in sizes)


def initial_state(case: Case, baseline: Baseline) -> Any:
    model = dataclasses.replace(case.model, baseline=baseline)
    variables = jax.jit(model.init)(jax.random.key(0), case.batch())
    return variables, OPTIMIZER.init(variables["params"])


def copy_for(case: Case, baseline: Baseline, state: Any) -> Any:
    """The same weights in that setting's shapes, which differ for nested scans."""
    like, form = jax.tree.flatten(jax.eval_shape(lambda: initial_state(case, baseline)))
    pairs = zip(jax.tree.leaves(state), like, strict=True)
    return form.unflatten(jnp.copy(x).reshape(y.shape) for x, y in pairs)


def compile_step(case: Case, baseline: Baseline, size: int, state: Any) -> jax.stages.Compiled:
    return compiled(
        step_of(dataclasses.replace(case.model, baseline=baseline), size), state, case.batch()
    )


def step_of(model: Any, size: int) -> Callable[[Any, Any], Any]:
    """On microbatches of `size`."""

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        variables, opt_state = state
        params, count = variables["params"], len(jax.tree.leaves(batch)[0]) // size

        @functools.partial(jax.value_and_grad, has_aux=True)
        def gradient(params: Any, batch: Any) -> Any:
            return model.apply(variables | {"params": params}, batch, mutable=["batch_stats"])

        def add(sums: Any, microbatch: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, gradient(params, microbatch)), None

        if count == 1:
            (loss, updates), grads = gradient(params, batch)
        else:
            folded = jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), batch)
            zeros = ((jnp.zeros(()), {}), jax.tree.map(jnp.zeros_like, params))
            sums, _ = jax.lax.scan(add, zeros, folded)
            (loss, updates), grads = jax.tree.map(lambda x: x / count, sums)
        changes, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return ({"params": optax.apply_updates(params, changes), **updates}, opt_state), loss

    return step


def compiled(step: Any, state: Any, batch: Any) -> jax.stages.Compiled:
    return compiler_of(step, state, batch)()


def compiler_of(step: Any, state: Any, batch: Any) -> Callable[[], jax.stages.Compiled]:
    """Traces now. What it gives compiles, and may run in another thread."""
    options = compiler_options(jax.default_backend())
    return functools.partial(jax.jit(step, donate_argnums=0).lower(state, batch).compile, options)
