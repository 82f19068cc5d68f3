"""Plans public models, as their own packages define them, with random weights.

python -m benchmarks.public_models [--models gat,unet] [--only memory|results]

For each it compiles a size at which activations dominate, and prints the plain step's peak, our
least budget and what that plan tiles. The CPU time of planning for that budget, and of refusing a
smaller one, is in plain compiles. Then it runs a small size at its least budget, and prints how far
the loss and the gradient are from those of `jax.value_and_grad`.

A model whose package is missing is skipped. These versions were run:

pip install --no-deps --target public jraph==0.0.6.dev0 keras==3.15.1 keras-hub==0.32.0 \\
    regex==2026.12.32 pdequinox==0.1.2 ott-jax==0.6.0 jaxopt==0.8.5 diffrax==0.7.2 \\
    sentencepiece==0.2.3

Put that folder on `PYTHONPATH`. The project's own development packages supply the rest.
"""

import argparse
import collections
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import jaxckpt
from benchmarks import peer
from benchmarks.accelerators import apart, print_row
from benchmarks.unet import timed
from jaxckpt.sizes import format_size

Array = jax.Array


class Model(NamedTuple):
    """A loss of the weights and a batch, with a function that makes the weights from a key."""

    loss: Callable[[Any, Any], Array]
    init: Callable[[Array], Any]
    batch: Any


def _normal(*shape: int, seed: int = 0) -> Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def _integers(limit: int, *shape: int, seed: int = 0) -> Array:
    return jnp.asarray(np.random.default_rng(seed).integers(limit, size=shape, dtype=np.int32))


def _mlp(*widths: int) -> nn.Module:
    return nn.Sequential([f for n in widths for f in (nn.Dense(n), nn.gelu)][:-1])


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _of_linen(loss: Callable[[Any], Array], batch: Any) -> Model:
    """Wraps a function of the batch that makes and calls linen modules."""

    class Loss(nn.Module):
        @nn.compact
        def __call__(self, batch: Any) -> Array:
            return loss(batch)

    return Model(Loss().apply, lambda key: Loss().init(key, batch), batch)


def _of_equinox(make: Callable[[Array], Any], loss: Callable[..., Array], batch: Any) -> Model:
    """Wraps the Equinox module that `make` builds from a key."""
    import equinox as eqx

    shapes = eqx.filter_eval_shape(make, jax.random.key(0))
    rest = eqx.filter(shapes, lambda x: not isinstance(x, jax.ShapeDtypeStruct))

    def init(key: Array) -> Any:
        return eqx.filter(make(key), eqx.is_array)

    return Model(lambda weights, batch: loss(eqx.combine(weights, rest), batch), init, batch)


def _of_keras(model: Any, loss: Callable[..., Array], batch: Any) -> Model:
    """Wraps a Keras model. `loss` gets it as a function of its inputs."""
    weights = [x.value for x in model.trainable_variables]
    rest = [x.value for x in model.non_trainable_variables]

    def of_weights(weights: Any, batch: Any) -> Array:
        return loss(lambda x: model.stateless_call(weights, rest, x)[0], batch)

    return Model(of_weights, lambda _: weights, batch)


def _graph(small: bool) -> Any:
    import jraph

    nodes, edges = (256, 8192) if small else (8192, 524288)
    ends = {
        name: _integers(nodes, edges, seed=i) for i, name in enumerate(("senders", "receivers"))
    }
    sizes = {"n_node": np.array([nodes]), "n_edge": np.array([edges])}
    return jraph.GraphsTuple(_normal(nodes, 16), _normal(edges, 4), globals=None, **ends, **sizes)


def gat(small: bool) -> Model:
    """Classifies nodes with two layers of jraph's GAT."""
    import jraph

    def logits(sent: Array, received: Array, edges: Array) -> Array:
        return nn.leaky_relu(nn.Dense(1)(jnp.concatenate([sent, received, edges], -1)))

    def loss(batch: Any) -> Array:
        graph, labels = batch
        for _ in range(2):
            graph = jraph.GAT(nn.Dense(64), logits)(graph)
        return _cross_entropy(nn.Dense(8)(graph.nodes), labels)

    graph = _graph(small)
    return _of_linen(loss, (graph, _integers(8, len(graph.nodes))))


def graph_network(small: bool) -> Model:
    """Passes messages twice with jraph's GraphNetwork, which carries features on the edges."""
    import jraph

    def loss(graph: Any) -> Array:
        for _ in range(2):
            updates = (jraph.concatenated_args(_mlp(128, 32)) for _ in range(2))
            graph = jraph.GraphNetwork(*updates)(graph)
        return jnp.mean(graph.nodes**2)

    return _of_linen(loss, _graph(small))


def qwen3_moe(small: bool) -> Model:
    """Predicts one sequence with keras-hub's Qwen3 mixture of experts, 2 of 8 for each token."""
    import keras_hub

    sizes = {"hidden_dim": 64, "intermediate_dim": 256, "moe_intermediate_dim": 256}
    heads = {"num_query_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    backbone = keras_hub.models.Qwen3MoeBackbone(
        512, num_layers=2, num_experts=8, top_k=2, **sizes, **heads
    )

    def loss(model: Any, tokens: Array) -> Array:
        logits = model({"token_ids": tokens, "padding_mask": jnp.ones_like(tokens)})
        return _cross_entropy(logits[:, :-1], tokens[:, 1:])

    model = keras_hub.models.Qwen3MoeCausalLM(backbone)
    return _of_keras(model, loss, _integers(512, 1, 512 if small else 4096))


def _of_field(make: Callable[[Array], Any], *shape: int) -> Model:
    batch = _normal(1, 1, *shape), _normal(1, 1, *shape, seed=1)
    return _of_equinox(make, lambda model, b: jnp.mean((jax.vmap(model)(b[0]) - b[1]) ** 2), batch)


def unet(small: bool) -> Model:
    """Steps one field with pdequinox's ClassicUNet, which has ten GroupNorms."""
    from pdequinox.arch import ClassicUNet

    def make(key: Array) -> Any:
        return ClassicUNet(2, 1, 1, num_levels=2, boundary_mode="dirichlet", key=key)

    return _of_field(make, *((256, 32) if small else (1024, 1024)))


def periodic_convnet(small: bool) -> Model:
    """Steps one volume with pdequinox's ConvNet, which pads each layer periodically."""
    from pdequinox.arch import ConvNet

    shape, depth = ((128, 8, 8), 2) if small else ((128, 128, 128), 4)
    return _of_field(lambda key: ConvNet(3, 1, 1, depth=depth, key=key), *shape)


def ntxent(small: bool) -> Model:
    """Embeds two views of each example, under optax's NT-Xent loss."""

    def loss(batch: Any) -> Array:
        return optax.losses.ntxent(_mlp(128, 32)(batch[0]), batch[1])

    rows = 512 if small else 8192
    return _of_linen(loss, (_normal(rows, 32), np.arange(rows, dtype=np.int32) // 2))


def sinkhorn(small: bool) -> Model:
    """Moves one point cloud towards another, by OTT's entropic transport cost."""
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers.linear import solve

    def loss(batch: Any) -> Array:
        return solve(PointCloud(_mlp(64, 3)(batch[0]), batch[1], epsilon=0.5)).reg_ot_cost

    points = 512 if small else 8192
    return _of_linen(loss, (_normal(points, 3), _normal(points, 3, seed=1)))


def lstm(small: bool) -> Model:
    """Reads four long sequences with Flax's RNN and LSTM cell."""

    def loss(x: Array) -> Array:
        states = nn.RNN(nn.OptimizedLSTMCell(128))(x)
        return jnp.mean((nn.Dense(8)(states)[:, :-1] - x[:, 1:]) ** 2)

    return _of_linen(loss, _normal(4, 256 if small else 8192, 8))


def neural_ode(small: bool) -> Model:
    """Integrates a learned field over one state with Diffrax's Tsit5 and its default adjoint."""
    import diffrax
    import equinox as eqx

    def loss(field: Any, start: Array) -> Array:
        term = diffrax.ODETerm(lambda t, y, _: jax.vmap(field)(y))
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 1 / 256, start, max_steps=256)
        return jnp.mean(solution.ys**2)

    def make(key: Array) -> Any:
        return eqx.nn.MLP(8, 8, 128, 2, jnp.tanh, key=key)

    return _of_equinox(make, loss, _normal(256 if small else 16384, 8))


MODELS = {
    f.__name__: f
    for f in (
        *(gat, graph_network, qwen3_moe, unet, periodic_convnet),
        *(ntxent, sinkhorn, lstm, neural_ode),
    )
}


def planned(model: Model, budget: int) -> Any:
    """Returns the model's loss and gradient as a step with a budget."""
    return jaxckpt.jit(lambda *args: jaxckpt.value_and_grad(model.loss)(*args), memory=budget)


def least_budget(model: Model, args: Any) -> int:
    """Returns the least budget that the planner accepts."""
    try:
        return planned(model, 1).plan_for(*args).peak_bytes
    except jaxckpt.BudgetError as error:
        return error.minimum_bytes


def memory_cells(model: Model) -> list[str]:
    """Compiles a model, and runs nothing."""
    args = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.batch))
    plain, compiling = timed(lambda: jax.jit(jax.value_and_grad(model.loss)).lower(*args).compile())
    least, refusing = timed(lambda: least_budget(model, args))
    plan, planning = timed(lambda: planned(model, least).plan_for(*args))
    methods = collections.Counter(region.method for region in plan.tiled)
    tiled = ", ".join(f"{count} × {method}" for method, count in methods.items()) or "nothing"
    sizes = format_size(peer.peak_of(plain)), format_size(least)
    times = f"{planning / compiling:.1f}", f"{refusing / compiling:.1f}"
    return [*sizes, f"{peer.peak_of(plain) / least:.1f}", tiled, *times]


def result_cells(model: Model) -> list[str]:
    """Runs a model at its least budget, and gives errors relative to the plain step's norms."""
    args = jax.jit(model.init)(jax.random.key(0)), model.batch
    step = planned(model, least_budget(model, args))
    pairs = zip(step(*args), jax.jit(jax.value_and_grad(model.loss))(*args), strict=True)
    flat = ([ravel_pytree(tree)[0] for tree in pair] for pair in pairs)
    errors = (np.linalg.norm(found - plain) / np.linalg.norm(plain) for found, plain in flat)
    return [str(len(step.plan.tiled)), *(f"{error:.0e}" for error in errors)]


TABLES = {
    "memory": (memory_cells, ["plain", "least", "ratio", "tiled", "planning", "refusing"]),
    "results": (result_cells, ["regions in tiles", "error in the loss", "error in the gradient"]),
}


def row(table: str, name: str) -> list[str]:
    """Returns one model's cells in a table, or says which package it lacks."""
    os.environ["KERAS_BACKEND"] = "jax"
    try:
        model = MODELS[name](small=table == "results")
    except ModuleNotFoundError as error:
        return [f"skipped: {error.name} is not installed"]
    return TABLES[table][0](model)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--only", choices=TABLES, help="print one of the two tables")
    args = parser.parse_args()
    if unknown := set(names := args.models.split(",")) - MODELS.keys():
        parser.error(f"no model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    for table in [args.only] if args.only else TABLES:
        print_row("model", *TABLES[table][1], header=True)
        for name in names:
            print_row(name, *apart(row, table, name))


if __name__ == "__main__":
    main()
