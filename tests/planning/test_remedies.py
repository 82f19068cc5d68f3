"""Each remedy in a `BudgetError` or a note is followed as it is written, and helps as it says."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import jaxckpt
from jaxckpt.sizes import parse_size
from tests import zoo

pytestmark = pytest.mark.slow
# The state outweighs the activations with the first batch, and the reverse holds with the second.
HEAVY, FEW = zoo.mlp_weights(1, 128, 256), zoo.normal(0, 1, 128)
LIGHT, MANY = zoo.mlp_weights(1, 8, 128), zoo.normal(0, 256, 8)
ADAM, NAMES = optax.adam(0.1), {"jax": jax, "jaxckpt": jaxckpt, "optax": optax}


def refusal(plan):
    with pytest.raises(jaxckpt.BudgetError) as caught:
        plan()
    return caught.value


def advice(error, pattern):
    """The code that `pattern` finds in a remedy, and the bytes that the remedy says it saves."""
    lines = [x for x in str(error).splitlines() if x.startswith("- ") and re.search(pattern, x)]
    assert len(lines) == 1, str(error)
    (line,) = lines
    saved = re.search(r"saves (?:about|up to) ([\d.]+ \w+)", line)
    return re.search(pattern, line)[0], saved and parse_size(saved[1], "the saving")


def keywords(code):
    return eval(f"dict({code})", dict(NAMES))


def jit_plan(optimizer=ADAM, w=HEAVY, x=FEW, loss=zoo.scoped_mlp, memory=1, **options):
    def step(scale, w, x, moments):
        updates, moments = optimizer.update(jaxckpt.grad(loss)(w, scale * x), moments)
        return optax.apply_updates(w, updates), moments

    jitted = jaxckpt.jit(step, memory=memory, static_argnums=0, **options)
    return jitted.plan_for(2, w, x, jax.eval_shape(optimizer.init, w))


def written_plan(w=HEAVY, x=FEW, loss=zoo.scoped_mlp, config=(), **options):
    def loss_fn(w, x, key):
        return jaxckpt.Loss(loss(w, x), weight=len(x))

    memory = jaxckpt.MemoryConfig(**{"max_memory_bytes": 1, **dict(config)})
    return jaxckpt.make_train_step(loss_fn, ADAM, w, x, memory=memory, **options).plan


def assert_saves(saved, before, plan):
    assert before.minimum_bytes - refusal(plan).minimum_bytes == pytest.approx(saved, rel=0.35)


def test_under_jit_the_budget_donation_and_compression_work():
    error = refusal(jit_plan)
    assert "MemoryConfig" not in str(error) and "max_memory_bytes" not in str(error)
    plan = jit_plan(**keywords(advice(error, r'memory=".*"')[0]))
    assert error.minimum_bytes <= plan.max_memory_bytes < 1.01 * error.minimum_bytes
    code, saved = advice(error, r"donate_argnums=\(.*\)")
    assert keywords(code) == {"donate_argnums": (1, 3)}
    donating = functools.partial(jit_plan, **keywords(code))
    assert_saves(saved, error, donating)
    error = refusal(donating)
    assert "donate" not in str(error)
    code, saved = advice(error, r"jaxckpt.compress_state\(optimizer\)")
    assert_saves(saved, error, lambda: donating(eval(code, NAMES | {"optimizer": ADAM})))


def test_nnx_objects_are_donated_by_position_or_by_name():
    def step(x, model, *, optimizer):
        optimizer.update(model, jaxckpt.grad(lambda m: m(x).var())(model))

    def plan(**options):
        return jaxckpt.jit(step, memory=1, **options).plan_for(FEW, model, optimizer=optimizer)

    model = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    error = refusal(plan)
    assert advice(error, r"compress_state\(optimizer\)")[1] > 2 * 128 * 128 * 4
    code, saved = advice(error, r'donate_argnums=1, donate_argnames="optimizer"')
    assert_saves(saved, error, lambda: plan(**keywords(code)))


def test_weights_that_are_not_replaced_are_not_to_be_donated():
    step = jaxckpt.jit(jaxckpt.grad(zoo.scoped_mlp), memory=1)
    assert "donate" not in str(refusal(lambda: step.plan_for(HEAVY, FEW)))


def test_the_options_of_make_train_step_work():
    def plan(config=(), **options):
        config = {"use_memory_pool": False, **dict(config)}
        return written_plan(config=config, **{"return_gradients": True, **options})

    error = refusal(plan)
    code, _ = advice(error, r'max_memory_bytes=".*"(?= in MemoryConfig)')
    assert plan(keywords(code)).peak_bytes <= 1.01 * error.minimum_bytes
    for name in ("use_memory_pool=True", "compress_state=4"):
        code, saved = advice(error, f"{name}(?= in MemoryConfig)")
        assert_saves(saved, error, functools.partial(plan, keywords(code)))
    code, saved = advice(error, "return_gradients=False")
    assert error.minimum_bytes - refusal(lambda: plan(**keywords(code))).minimum_bytes >= 0
    assert saved == sum(x.nbytes for x in jax.tree.leaves(HEAVY))


def test_the_mesh_that_it_spells_is_enough():
    w, x = zoo.stacked(zoo.mlp_weights(8, 32, 64)), zoo.normal(0, 2, 32)
    plan = functools.partial(
        jit_plan, ADAM, w, x, zoo.scanned_mlp, memory="400KiB", donate_argnums=(1, 3)
    )
    code, _ = advice(refusal(plan), r"mesh=jax.make_mesh\(.*\)")
    assert plan(**keywords(code)).peak_bytes <= 400 * 1024


def test_eager_reduction_is_spelled_with_the_budget():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(zoo.normal(0, 1024, 32), jax.NamedSharding(mesh, PartitionSpec("data")))
    w = jax.device_put(zoo.stacked(zoo.mlp_weights(8, 32, 128)), x.sharding.update(spec=jax.P()))
    plan = functools.partial(jit_plan, optax.sgd(0.1), w, x, zoo.scanned_mlp, donate_argnums=1)
    error = refusal(lambda: plan(memory="1KiB"))
    code, saved = advice(error, r'memory=jaxckpt.MemoryConfig\("1KiB", lazy_gradients=False\)')
    gain = error.minimum_bytes - refusal(lambda: plan(**keywords(code))).minimum_bytes
    assert saved / 3 < gain <= saved


@pytest.mark.parametrize("plan", [jit_plan, written_plan])
def test_time_steps_are_not_examples_and_the_batch_axis_is_named(plan):
    def loss(w, x):
        states = jax.lax.scan(
            lambda h, x: (zoo.mlp_layer(w[0], h + x),) * 2, jnp.zeros(x.shape[1:]), x
        )[1]
        return jnp.mean(states**2)

    plan = functools.partial(plan, w=LIGHT, x=jnp.ones((6, 128, 8)), loss=loss)
    error = refusal(plan)
    assert "examples" not in str(error) and "microbatch_size" not in str(error)
    code, _ = advice(error, r"batch_axis=\d")
    assert refusal(lambda: plan(**keywords(code))).minimum_bytes < error.minimum_bytes / 2


def test_microbatches_can_be_pinned_where_the_planner_cannot_check_the_rows():
    def loss(w, x):
        @jax.custom_jvp
        def opaque(h):
            return jax.pure_callback(abs, jax.typeof(h), h)

        opaque.defjvp(lambda primals, tangents: (opaque(*primals), *tangents))
        return jnp.mean((opaque(x @ w[0][0]) @ w[0][1]) ** 2)

    error = refusal(lambda: jit_plan(w=LIGHT, x=MANY, loss=loss))
    code, _ = advice(error, r"jaxckpt.microbatch_value_and_grad with microbatch_size=\d+")
    name, options = code.split(" with ")
    gradient = eval(name, NAMES)(lambda w, x, key: loss(w, x), **keywords(options))
    step = jaxckpt.jit(gradient, memory=error.minimum_bytes // 2)
    with pytest.warns(UserWarning, match="could not be checked"):
        assert step.plan_for(LIGHT, MANY, jax.random.key(0)).peak_bytes < error.minimum_bytes / 2


def test_a_pinned_strategy_is_named():
    plan = functools.partial(jit_plan, w=zoo.mlp_weights(4, 8, 128), x=MANY[None])
    error = refusal(lambda: plan(strategy="uniform:4"))
    assert advice(error, "Leave out strategy=")
    assert plan(memory=int(0.8 * error.minimum_bytes)).recompute_flops


def test_a_hessian_vector_product_can_be_written_as_the_note_says():
    def product(grad):
        return lambda p, v, x: jax.jvp(jax.jit(grad(lambda p: zoo.scoped_mlp(p, x))), (p,), (v,))[1]

    def as_advised(p, v, x):
        return eval(code, NAMES | {"loss": lambda p: zoo.scoped_mlp(p, x), "v": v})(p)

    args = LIGHT, LIGHT, MANY
    error = refusal(lambda: jaxckpt.jit(product(jaxckpt.grad), memory=1).plan_for(*args))
    code, _ = advice(error, r"jaxckpt.grad\(lambda.*\)")
    step = jaxckpt.jit(as_advised, memory=error.minimum_bytes // 2)
    zoo.assert_close(step(*args), jax.jit(product(jax.grad))(*args), 1e-4)


# Each returns a step that gets a note, or with `follows` one that does as the note says.


def reading_a_ref(follows):
    def step(w, x):
        ref = jax.new_ref(x)
        read = ref[...]
        return jaxckpt.grad(lambda w: zoo.scoped_mlp(w, read if follows else ref[...]))(w)

    return step, "Read and write the ref outside the loss"


def closing_over_a_tracer(follows):
    def loss(w, x):
        scale = x.mean()
        scaled = jax.custom_jvp(lambda h, s: h * (s if follows else scale))
        scaled.defjvp(lambda p, t: (scaled(*p), t[0] * (p[1] if follows else scale)))
        return scaled(zoo.scoped_mlp(w, x), scale)

    return jaxckpt.grad(loss), "Pass that value to it as an argument"


def searching_a_line(follows):
    def step(w, x):
        def loss(w):
            return zoo.scoped_mlp(w, x)

        search, both = optax.scale_by_zoom_linesearch(2), jaxckpt.value_and_grad(loss)
        value, grad = both(w)
        value_fn = jaxckpt.value_and_grad(loss).value if follows else loss
        return search.update(grad, search.init(w), w, value=value, grad=grad, value_fn=value_fn)[0]

    return step, "value_fn=jaxckpt.value_and_grad(loss).value"


def inside_a_shard_map(follows):
    def step(w, x):
        mesh, rows = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
        gradient = jaxckpt.grad(zoo.scoped_mlp)
        mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), rows), out_specs=jax.P())
        return gradient(w, x) if follows else mapped(w, x)

    return step, "Shard the arguments instead"


@pytest.mark.parametrize(
    "case", [reading_a_ref, closing_over_a_tracer, searching_a_line, inside_a_shard_map]
)
def test_a_step_that_follows_its_note_is_planned(case):
    def notes(step):
        return jaxckpt.jit(step, memory=None).plan_for(LIGHT, MANY).notes

    step, remedy = case(follows=False)
    assert any(remedy in note for note in notes(step))
    assert not [note for note in notes(case(follows=True)[0]) if "planned" in note]


def test_a_second_derivative_whose_rows_mix_is_not_sent_to_jaxckpt_grad():
    def product(w, x):
        gradient = jax.jit(jaxckpt.grad(lambda w: jax.nn.softmax(x @ w @ x.T).var()))
        return jax.jvp(gradient, (w,), (w,))[1]

    error = refusal(lambda: jaxckpt.jit(product, memory=1).plan_for(jnp.eye(8), MANY))
    assert "a plain derivative is taken" in str(error) and "jaxckpt.grad" not in str(error)
