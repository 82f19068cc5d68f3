"""Solvers under `vmap`, and kernels of the user's own, run in tiles of rows."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import ode
from jax.experimental import pallas as pl

import jaxckpt
from jaxckpt.accumulation.phases import phases_of
from jaxckpt.problem.options import Options
from jaxckpt.problem.plan import Plan
from jaxckpt.problem.row_tiles import row_tiles, why_not_tiled
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.transforms.batch import Batch
from tests import zoo
from tests.devices.test_targets import cuda

W = {"a": zoo.normal(0, 8, 32) / 3, "b": zoo.normal(1, 32, 8) / 9}
X = zoo.normal(2, 14, 8)


def field(w, y):
    return jnp.tanh(y @ w["a"]) @ w["b"]


def by_diffrax(solver, **options):
    term = diffrax.ODETerm(lambda t, y, w: field(w, y))

    def solve(w, y):
        return diffrax.diffeqsolve(term, solver, 0.0, 1.0, 0.2, y, w, max_steps=32, **options).ys[0]

    return solve


def matrix(w, y):
    return jnp.eye(8) * (1 + y @ y) + w["a"] @ w["a"].T / 9 + jnp.outer(y, y)


def fixed_point(w, y):
    def solve(f, z):
        return jax.lax.while_loop(lambda z: jnp.abs(f(z)).max() > 1e-5, lambda z: z - f(z), z)

    def tangent_solve(g, b):
        return jnp.linalg.solve(jax.jacobian(g)(b), b)

    return jax.lax.custom_root(lambda z: z - field(w, z) / 4 - y, y, solve, tangent_solve)


def pallas(fn, *xs, rows=True):
    """Runs `fn` on each row, or with the whole arrays as one block."""

    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    spec = pl.BlockSpec((None, 8), lambda i: (i, 0))
    grid = {"grid": (len(xs[0]),), "in_specs": [spec] * len(xs), "out_specs": spec} if rows else {}
    return pl.pallas_call(
        kernel, jax.ShapeDtypeStruct(xs[0].shape, "float32"), interpret=True, **grid
    )(*xs)


def with_kernels(rows):
    fn = jax.custom_vjp(lambda y: pallas(jnp.sin, y, rows=rows))
    fn.defvjp(
        lambda y: (fn(y), y), lambda y, g: (pallas(lambda y, g: g * jnp.cos(y), y, g, rows=rows),)
    )
    return fn


def mapped(solve):
    return jax.vmap(solve, (None, 0))


ADAPTIVE = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-4)}
MODELS = {
    "linear solve": mapped(lambda w, y: jnp.linalg.solve(matrix(w, y), field(w, y))),
    "kernel with a grid": lambda w, x: with_kernels(rows=True)(field(w, x)),
    "kernel under vmap": mapped(lambda w, y: with_kernels(rows=False)(field(w, y))),
    "conjugate gradients": mapped(lambda w, y: jax.scipy.sparse.linalg.cg(matrix(w, y), y)[0]),
    "fixed point": mapped(fixed_point),
    "odeint": mapped(
        lambda w, y: ode.odeint(lambda y, t, w: field(w, y), y, jnp.arange(2.0), w)[1]
    ),
    "diffrax": mapped(by_diffrax(diffrax.Euler())),
    "adaptive diffrax": mapped(by_diffrax(diffrax.Tsit5(), **ADAPTIVE)),
}


def step_of(model):
    return WrittenStep(specify(lambda w, x, key: jnp.mean(model(w, x) ** 2), optax.sgd(1), W, X))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", MODELS)
def test_tiles_give_the_whole_batchs_gradient(name):
    step = step_of(MODELS[name])
    assert not why_not_tiled(step.gradient, independent=True)
    loop = Plan.empty(step, step.gradient).then(Batch(4, row_tiles(step.gradient))).runner()
    assert loop.split.note(4).startswith("Rows are independent")
    outputs, grads = jax.jit(lambda *args: loop(list(args), 1.0))(*W.values(), X, jax.random.key(0))
    want = jax.jit(jax.value_and_grad(lambda w: jnp.mean(MODELS[name](w, X) ** 2)))(W)
    zoo.assert_close((outputs[0], grads), want, 1e-4)


def test_a_kernel_that_sees_all_rows_or_its_place_is_not_cut():
    def placed(y):
        return pallas(lambda y: y * pl.program_id(0), y)

    for kernel in (with_kernels(rows=False), placed):
        step = step_of(lambda w, x, kernel=kernel: field(w, x) * kernel(x @ np.eye(8)))
        assert "pallas_call" in Batch.offer(Plan.empty(step, step.gradient), Options())[0].note
        tiled = phases_of(step.gradient.batch).tiled.program
        assert not [n for n in tiled.walk() if "pallas" in n.name]


@pytest.mark.slow
def test_a_neural_ode_fits_a_budget_and_takes_a_pinned_size():
    w = {"a": zoo.normal(0, 8, 512) / 3, "b": zoo.normal(1, 512, 8) / 40}
    x = zoo.normal(2, 128, 8)

    def loss_fn(w, x, key):
        return jaxckpt.Loss(jnp.mean(MODELS["diffrax"](w, x) ** 2), weight=len(x))

    want = jax.jit(jax.grad(lambda w: loss_fn(w, x, None).value))(w)
    for options in ({"memory": jaxckpt.MemoryConfig("400kB")}, {"microbatch_size": 16}):
        step = jaxckpt.make_train_step(
            loss_fn, optax.sgd(1), w, x, return_gradients=True, **options
        )
        assert step.plan.settings.gradient_accumulation > 1
        zoo.assert_close(step(step.init(w, jax.random.key(0)), x)[1]["gradients"], want)


@cuda
@pytest.mark.parametrize("shared_bias", [False, True])
def test_a_model_that_calls_cudnn_itself_is_split(shared_bias, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # JAX asks the attached card for these, and there is none.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92302)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)

    def loss_fn(w, x, key):
        def layer(x, w):
            q = (x @ w).reshape(*x.shape[:2], 4, 64)
            y = jax.nn.dot_product_attention(q, q, q, bias, is_causal=True, implementation="cudnn")
            return x + y.reshape(x.shape), None

        bias = w["bias"] if shared_bias else None
        return jax.lax.scan(layer, x, w["layers"])[0].astype(np.float32).var(-1).mean()

    shapes = {"layers": (4, 256, 256), "bias": (1, 4, 256, 256)}
    w = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((256, 256, 256), jnp.bfloat16)
    memory = jaxckpt.MemoryConfig("80MiB")
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(1), w, x, memory=memory, target="h100")
    assert step.plan.settings.gradient_accumulation > 1
    assert "cudnn$fmha" in step.compiled.as_text()
