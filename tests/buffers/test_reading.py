"""The compiler's buffers, against its own totals and offsets and against lines that are known."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.buffers.names import parse_name
from jaxckpt.buffers.reading import read_buffers
from jaxckpt.buffers.sources import keeping_sources
from jaxckpt.planning.compile import peak_of
from jaxckpt.problem.xla_options import compiler_options

TARGETS = pytest.mark.parametrize("target", [None, pytest.param("h100", marks=pytest.mark.cuda)])


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


def compiled_for(target, fn, *args, **options):
    if target:
        sharding = NamedSharding(jaxckpt.target_mesh(target), PartitionSpec())
        args = jax.tree.map(lambda x: x.update(sharding=sharding), args)
    settings = compiler_options("gpu" if target else "cpu", attached=not target)
    with keeping_sources(in_cache_key=True):
        return jax.jit(fn, **options).lower(*args).compile(settings)


def checked(compiled):
    """Reads the buffers, and checks them against the compiler's total and their own offsets."""
    memory, held = read_buffers(compiled), []
    for new in sorted(memory.buffers, key=lambda x: x.start):
        held = [x for x in held if x.stop > new.start]
        for x in (x for x in held if x.allocation == new.allocation):
            assert x.offset + x.nbytes <= new.offset or new.offset + new.nbytes <= x.offset
        held.append(new)
    constants = sum(x.nbytes for x in memory.at_peak if x.phase == "constant")
    total = sum(x.nbytes for x in memory.at_peak) + memory.padding_bytes
    assert total - constants <= peak_of(compiled) <= total  # It leaves out those in the code.
    assert memory.padding_bytes >= 0
    return memory


def scanned_loss(w, x):
    def layer(h, w):
        with jax.named_scope("layer"):
            return jnp.tanh(h @ w), None

    return jnp.mean(jax.lax.scan(layer, x, w)[0] ** 2)


def descend(params, x):
    return {"w": params["w"] - 0.1 * jax.grad(scanned_loss)(params["w"], x)}


@TARGETS
def test_stacked_residuals_belong_to_the_line_that_fills_them(target):
    args = {"w": floats(8, 32, 32)}, floats(512, 32)
    compiled = compiled_for(target, descend, *args, donate_argnums=0)
    memory = checked(compiled)
    stacked = [x for x in memory.buffers if x.shape == (8, 512, 32)]
    assert memory.at_peak[0] in stacked
    assert {(x.source.file, x.source.line, x.module, x.phase) for x in stacked} == {
        (__file__, line_of(scanned_loss, "tanh"), "layer", "forward")
    }
    given = {x.name: (x.nbytes, x.is_donated) for x in memory.at_peak if x.phase == "argument"}
    assert given == {"params['w']": (8 * 32 * 32 * 4, True), "x": (512 * 32 * 4, False)}
    assert not any(x.phase == "result" and x.shape for x in memory.buffers)
    assert memory.padding_bytes < 0.05 * memory.peak_bytes
    if target:  # There the compiler states what is live at its peak.
        live = compiled.memory_analysis().peak_memory_in_bytes
        assert max(memory.levels) == pytest.approx(live, rel=0.001)


@TARGETS
def test_a_peak_inside_a_branch_inside_a_loop(target):
    def wide(x):
        pairs = jnp.sort(x[:, None] * x[None], axis=1)
        return pairs[:, 7]

    def fn(x):
        def body(x):
            return jax.lax.cond(x[0] > 0, wide, jnp.cos, x)

        return {"end": jax.lax.while_loop(lambda x: x.sum() < 9, body, x)}

    memory = checked(compiled_for(target, fn, floats(256)))
    top = memory.at_peak[0]
    assert top.nbytes >= 256 * 256 * 4
    assert top.source.line == line_of(wide, "sort")
    assert [x.name for x in memory.at_peak if x.phase == "result"] == ["result['end']"]


def test_each_pass_is_told_apart():
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.trace(0.9))

    def step(w, state, x):
        def loss(w):
            h = jax.checkpoint(lambda w: jnp.sin(x @ w) @ w.T)(w)
            return jnp.sum(jnp.sin(h) @ w)

        updates, _ = optimizer.update(jax.grad(loss)(w), state)
        return jnp.sort(updates, axis=0) @ w.T

    w = floats(16, 24)
    args = w, jax.eval_shape(optimizer.init, w), floats(64, 16)
    buffers = checked(compiled_for(None, step, *args)).buffers
    found = {(x.phase, x.source.line) for x in buffers if x.is_temporary and x.shape}
    inner = line_of(step, "checkpoint")
    assert {("forward", inner), ("recomputed", inner), ("backward", inner)} <= found
    assert ("update", line_of(step, "sort")) in found
    assert "state[1].trace" in {x.name for x in buffers}


@pytest.mark.parametrize("target", [None, pytest.param("h100-4", marks=pytest.mark.cuda)])
def test_figures_under_a_mesh_are_for_one_device(target):
    mesh = jaxckpt.target_mesh(target) if target else jax.sharding.Mesh(jax.devices(), ("data",))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    args = {"w": floats(4, 32, 32).update(sharding=rows)}, floats(512, 32).update(sharding=rows)
    with keeping_sources(in_cache_key=True):
        options = compiler_options("gpu" if target else "cpu", attached=not target)
        memory = checked(jax.jit(descend).lower(*args).compile(options))
    assert memory.at_peak[0].shape == (4, 128, 32)
    assert {x.name: x.shape for x in memory.at_peak}["x"] == (128, 32)


@pytest.mark.cuda
def test_the_hosts_memory_does_not_count():
    def fn(x, far):
        return x @ jax.device_put(far, jax.memory.Space.Device)[:64]

    sharding = NamedSharding(jaxckpt.target_mesh("h100"), PartitionSpec())
    host = NamedSharding(sharding.mesh.abstract_mesh, PartitionSpec(), memory_kind="pinned_host")
    far = floats(4096, 64).update(sharding=host)
    lowered = jax.jit(fn).lower(floats(8, 64).update(sharding=sharding), far)
    memory = checked(lowered.compile(compiler_options("gpu", attached=False)))
    assert [x.name for x in memory.buffers if x.phase == "argument"] == ["x"]


def test_a_closed_over_array_is_listed():
    table = jax.random.normal(jax.random.key(0), (64, 64))
    memory = checked(compiled_for(None, lambda unused, x: x @ table, floats(3), floats(2, 64)))
    assert [(x.name, x.position) for x in memory.at_peak if x.phase == "argument"] == [("x", 1)]
    assert (memory.at_peak[0].nbytes, memory.at_peak[0].phase) == (table.nbytes, "constant")
    assert memory.at_peak[0].source.file == __file__


def test_a_ref_and_a_print_do_not_shift_the_results():
    total = jax.new_ref(jnp.zeros((8, 8)))

    def fn(x):
        jax.debug.print("{}", x[0, 0], ordered=True)
        total[...] += x @ x.T
        return {"twice": 2 * x}

    memory = checked(compiled_for(None, fn, floats(8, 3)))
    held = {(x.phase, x.shape): x for x in memory.at_peak}
    assert held["result", (8, 3)].name == "result['twice']"
    assert held["argument", (8, 8)].is_donated


@pytest.mark.slow
def test_a_planned_step_keeps_the_users_lines():
    def loss(w, x):
        with jax.named_scope("mlp"):
            h = jax.nn.silu(x @ w)
        with jax.named_scope("head"):
            return jnp.sum(jax.nn.log_softmax(h @ w.T @ w)[:, 0])

    step = jaxckpt.jit(lambda w, x: jaxckpt.grad(loss)(w, x), memory="600KiB")
    with keeping_sources(in_cache_key=True):
        step.plan_for(floats(16, 512), floats(1024, 16))
    large = [x for x in checked(step.compiled).buffers if x.is_temporary and x.nbytes > 4096]
    assert max(x.nbytes for x in large) < 1024 * 512 * 4
    lines = {(line_of(loss, "silu"), "mlp"), (line_of(loss, "log_softmax"), "head")}
    assert {(x.source.line, x.module) for x in large} == lines


def test_the_persistent_cache_gives_no_other_runs_lines(tmp_path):
    if not jax.config.values["jax_compilation_cache_dir"]:
        pytest.skip("needs the persistent cache")
    for line in (2, 5):
        code = "def fn(x):" + "\n" * (line - 1) + "    return jnp.sort(x @ x.T)[0]"
        exec(compile(code, str(tmp_path / "model.py"), "exec"), names := {"jnp": jnp})
        fresh = functools.partial(names["fn"])
        assert checked(compiled_for(None, fresh, floats(64, 3))).at_peak[0].source.line == line


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("jit(f)/jvp(<GPT>)/b/0<B>/b/0/up<Dense>/jit(silu)/mul", ("b/0/up", "forward", "mul")),
        ("jit(f)/transpose(jvp(a))/jvp(a)/checkpoint/mul", ("a", "backward", "mul")),
        (
            "jit(f)/transpose(jvp())/checkpoint/rematted_computation/a/sin",
            ("a", "recomputed", "sin"),
        ),
        ("jit(f)/transpose(jvp())/while/body/jvp(a)/exp", ("a", "recomputed", "exp")),
        ("jit(f)/vmap(a (b))/ij,jk->ik/dot_general;jit(f)/c/add", ("a (b)", None, "dot_general")),
        ("jit(f)/(transpose(jvp(a))/sum:transpose(jvp(b))/sum)", ("a", "backward", "sum")),
        ("jit(f)/transpose(jvp(a))/jvp(b)/while/body/mul", ("a/b", "backward", "mul")),
        ("jit(f)/transpose(jvp(a<S>))/jvp(a<S>)/a/a<Dense>/mul", ("a/a", "backward", "mul")),
        ("", ("", None, "")),
    ],
)
def test_names(name, parts):
    assert parse_name(name) == parts
