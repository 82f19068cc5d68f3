"""A small language model with a sharding for each kind of parallelism, and its plain step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import Loss
from tests import zoo

KEY = jax.random.key(0)
# The mesh, then the axes of the rows, of the weights' width and of their hidden units.
LAYOUTS = {
    "dp": ({"data": 4}, "data", None, None),
    "fsdp": ({"data": 4}, "data", "data", None),
    "tp": ({"model": 4}, None, None, "model"),
    "dp+tp": ({"data": 2, "model": 2}, "data", None, "model"),
    "dp+fsdp": ({"data": 2, "fsdp": 2}, ("data", "fsdp"), "fsdp", None),
}


def weights(layers=2, width=16, hidden=32):
    up, down = zoo.stacked(zoo.mlp_weights(layers, width, hidden))
    return {"embed": zoo.normal(7, 12, width), "up": up, "down": down, "bias": jnp.zeros(hidden)}


def examples(count=16, length=3):
    rng = np.random.default_rng(1)
    mask = rng.random((count, length)) < 0.7
    mask[: count // 4] = False  # One whole data shard is padding.
    return {"tokens": rng.integers(0, 12, (count, length), np.int32), "mask": mask}


def loss_on(rows=None, explicit=False, mesh=None):
    """The loss as users write it for a mesh: it names the axis of the rows wherever it can."""
    typed = {"out_sharding": P(rows)} if explicit else {}

    def loss_fn(w, batch, key):
        def layer(x, pair):
            hidden = jax.nn.relu(x @ pair[0] + w["bias"]) if not explicit else up(x, pair[0])
            x = x + jnp.einsum("bth,hd->btd", hidden, pair[1], **typed)
            if mesh is not None and not explicit:
                x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(rows)))
            return x, None

        def up(x, kernel):
            spec = P(rows, None, jax.typeof(kernel).sharding.spec[1])
            return jax.nn.relu(jnp.einsum("btd,dh->bth", x, kernel, out_sharding=spec) + w["bias"])

        x = w["embed"].at[batch["tokens"]].get(**typed)
        x, _ = jax.lax.scan(layer, x, (w["up"], w["down"]))
        errors, count = jnp.mean((x - 1) ** 2, -1) * batch["mask"], batch["mask"].sum()
        value = errors.sum() / jnp.maximum(count, 1)
        aux = {"errors": errors, "count": count, "half": value / 2, "any": batch["mask"].any()}
        return Loss(value, weight=count, aux=aux)

    return loss_fn


def setup(layout, explicit=False, model=None, batch=None):
    """The loss, the weights and the batch, on four devices."""
    axes, rows, width, hidden = LAYOUTS[layout]
    kind = AxisType.Explicit if explicit else AxisType.Auto
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), (kind,) * len(axes))
    specs = {
        "embed": P(None, width),
        "up": P(None, width, hidden),
        "down": P(None, hidden, width),
        "bias": P(hidden),
    }
    model = jax.device_put(
        model or weights(), {k: NamedSharding(mesh, s) for k, s in specs.items()}
    )
    batch = jax.device_put(batch or examples(), NamedSharding(mesh, P(rows)))
    return loss_on(rows, explicit, mesh), model, batch


def by_hand(optimizer, steps=2):
    """The weights and the last loss after plain steps on one device."""

    @jax.jit
    def step(w, opt_state):
        def value(w):
            loss = loss_on()(w, examples(), None)
            return loss.value, loss

        grads, loss = jax.grad(value, has_aux=True)(w)
        updates, opt_state = optimizer.update(grads, opt_state, w)
        return optax.apply_updates(w, updates), opt_state, loss

    w = weights()
    opt_state = optimizer.init(w)
    for _ in range(steps):
        w, opt_state, loss = step(w, opt_state)
    return w, loss


def train(step, model, batch, steps=2):
    state = step.init(model, KEY)
    for _ in range(steps):
        state, metrics = step(state, batch)
    return state, metrics


def collectives(compiled):
    """The compiled program's collectives as `(kind, result types)`: inside loops, and outside."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%?(\S+) \(.*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    )
    looped = {name for body in bodies.values() for name in re.findall(r"body=%?([\w.\-]+)", body)}
    for _ in bodies:
        named = {word for name in looped for word in re.findall(r"%([\w.\-]+)", bodies[name])}
        if named & bodies.keys() <= looped:
            break
        looped |= named & bodies.keys()
    kinds = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"
    inside, outside = [], []
    for name, body in bodies.items():
        found = re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", body)
        (inside if name in looped else outside).extend((kind, types) for types, kind in found)
    return inside, outside
