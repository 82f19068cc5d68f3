import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.rates import CPU
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from jaxckpt.ir.sharding import split_of
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.sites import TileableRegions, TileChoice


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def integers(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(high, size=shape), np.int32)


def shapes_in(program):
    for node in program.nodes:
        yield from map(program.shape, node.inputs + node.outputs)
        yield from (shape for body in node.expanded_bodies() for shape in shapes_in(body))


class Case:
    """`loss(weights, needs_grad, data)`, whose first result is differentiated for the first two."""

    def __init__(
        self,
        loss,
        weights,
        needs_grad,
        data=(),
        rewrite=lambda program: program,
        kernels=None,
        leading=(),
        hardware=CPU,
        enlarges=lambda length: False,
    ):
        self.arrays, form = jax.tree.flatten((weights, needs_grad, data))
        own, self.count = len(jax.tree.leaves(weights)), len(jax.tree.leaves((weights, needs_grad)))
        self.program = rewrite(
            trace(lambda *xs: jax.tree.leaves(loss(*jax.tree.unflatten(form, xs))), *self.arrays)
        )
        graph = Graph(self.program, range(own), range(self.count), [0])
        inputs = zip(self.program.inputs, self.arrays, strict=True)
        splits = {v: split_of(getattr(x, "sharding", None), np.ndim(x), leading) for v, x in inputs}
        splits = splits if any(map(any, splits.values())) else None
        self.sites = TileableRegions(
            graph, splits, smallest=1024, kernels=kernels, hardware=hardware, enlarges=enlarges
        )

    def tiled(self, form, *sizes, length=None):
        """The program with each site that has this form in it, along its longest such axis."""
        tiling = []
        for i, site in enumerate(self.sites):
            methods = [
                w for w in site.methods if w.form == form and length in (None, *w.lengths[:1])
            ]
            tiling += [TileChoice(i, form, method.dim, sizes) for method in methods[:1]]
        assert tiling, [(site.reason, [w.form for w in site.methods]) for site in self.sites]
        return self.sites.tiled(tuple(tiling))

    def gradient(self, program):
        def loss(needs_grad, data):
            results = run(program, [*needs_grad, *data])
            return results[0], results

        return jax.grad(loss, has_aux=True)

    def results(self, program):
        return jax.jit(self.gradient(program))(self.arrays[: self.count], self.arrays[self.count :])

    def both_passes(self, program):
        split = self.arrays[: self.count], self.arrays[self.count :]
        return trace(lambda *xs: jax.tree.leaves(self.gradient(program)(*xs)), *split, expand=True)

    def widest(self, program):
        """The most elements of any array in either pass."""
        return max(map(math.prod, shapes_in(self.both_passes(program))))

    def most_along(self, program, length):
        """The most dimensions of this length that any array has in either pass."""
        return max(shape.count(length) for shape in shapes_in(self.both_passes(program)))

    def check(self, program, tolerance=2e-5):
        pairs = (jax.tree.leaves(self.results(p)) for p in (program, self.program))
        for actual, expected in zip(*pairs, strict=True):
            assert actual.dtype == expected.dtype
            actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
            scale = max(np.nanmax(np.abs(expected), initial=0), 1e-2)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
