import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxckpt.ir import params
from jaxckpt.ir.primitives import Op
from jaxckpt.rewrites.half.casting import HalfPrecision
from tests.rewrites.tiling.support import Case, integers, normal

B, L, D, V = 2, 29, 6, 50
entropy = optax.softmax_cross_entropy_with_integer_labels


def shifted(logits, data):
    logits, labels = logits[:, :-1], data["labels"][:, 1:]
    return entropy(logits.reshape(-1, V), labels.reshape(-1)).mean()


def with_metrics(logits, data):
    losses = entropy(logits, data["labels"])
    total = (losses * data["mask"]).sum() / data["mask"].sum()
    return total, losses, (logits.argmax(-1) == data["labels"]).mean(), logits.max()


def picked(logits, data):
    return -jax.nn.log_softmax(logits.reshape(-1, V))[
        jnp.arange(B * L), data["labels"].ravel()
    ].mean()


def preference(logits, data):
    chosen, rejected = -entropy(logits, data["labels"])[:, 1:].reshape(B, 2, -1).sum(-1)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

HEADS = {
    "masked, with metrics": with_metrics,
    "shifted": shifted,
    "z-loss": lambda logits, data: (
        entropy(logits, data["labels"]).mean() + 0.1 * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)
    ),
    "smoothed": lambda logits, data: optax.softmax_cross_entropy(
        logits, optax.smooth_labels(jax.nn.one_hot(data["labels"], V), 0.1)
    ).mean(),
    "capped": lambda logits, data: entropy(3 * jnp.tanh(logits / 3), data["labels"]).mean(),
    "shifted log-probabilities": lambda logits, data: jnp.take_along_axis(
        -jax.nn.log_softmax(logits)[:, :-1], data["labels"][:, 1:, None], -1
    ).mean(),
    "picked by index": picked,
    "distilled": lambda logits, data: optax.kl_divergence(
        jax.nn.log_softmax(logits / 2), jax.nn.softmax(data["teacher"] @ data["table"] / 2)
    ).mean(),
    "squared afterwards": lambda logits, data: entropy(logits, data["labels"]).mean() ** 2,
    "clipped policy ratios": lambda logits, data: jnp.mean(
        jnp.clip(jnp.exp(4 - entropy(logits, data["labels"])), 0.1, 1.2) * data["mask"]
    ),
}


def head_case(head, wrap=lambda fn: fn, **options):
    def logits(w, tokens):
        return jnp.tanh(w["table"][tokens] @ w["dense"]) @ w["table"].T + w["bias"]

    weights = {"table": normal(0, V, D), "dense": normal(1, D, D), "bias": normal(2, V)}
    data = {
        "tokens": integers(0, V, B, L),
        "labels": integers(1, V, B, L),
        "mask": integers(2, 2, B, L).astype(np.float32),
        "teacher": normal(3, B, L, 3),
        "table": normal(4, 3, V),
    }
    return Case(
        lambda w, _, data: head(wrap(logits)(w, data["tokens"]), data), weights, (), data, **options
    )


def matmul_flops(case, program):
    def of(program):
        return sum(
            params.matmul_flops(node, program)
            if node.is_a(Op.MATMUL)
            else params.iterations(node) * sum(map(of, node.expanded_bodies()))
            for node in program.nodes
            if not params.has_rare_branch(node)
        )

    return of(case.both_passes(program))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_takes_its_gradient_in_the_tile_and_repeats_no_product(name):
    case = head_case(HEADS[name])
    program = case.tiled("summed", 4)
    case.check(program)
    assert case.widest(program) <= B * 4 * V
    assert matmul_flops(case, program) <= matmul_flops(case, case.program)


@pytest.mark.parametrize(
    "head", [preference, lambda logits, data: entropy(clipped(logits), data["labels"]).mean()]
)
def test_a_head_whose_cotangents_come_later_is_recomputed(head):
    case = head_case(head)
    assert {method.form for method in case.sites[0].methods} == {"recomputed"}
    case.check(case.tiled("recomputed", 8))


@pytest.mark.parametrize("narrower", [V, V - 20])
def test_heads_that_learn_each_others_labels_run_in_the_same_tiles(narrower):
    def loss(w, _, x):
        first, second = (x @ table for table in w)
        labels = (logits.argmax(-1) % narrower for logits in (second, first))
        return sum(entropy(*pair).mean() for pair in zip((first, second), labels, strict=True))

    case = Case(loss, [normal(0, D, V), normal(1, D, narrower)], (), normal(2, B, L, D))
    program = case.tiled("summed", 4, length=L)
    case.check(program)
    assert case.widest(program) <= B * 4 * V


def test_a_head_ends_where_an_effect_waits_for_it():
    scale = jax.new_ref(jnp.float32(2))

    def head(logits, data):
        losses = entropy(logits, data["labels"])
        jax.debug.callback(lambda _: None, losses, ordered=True)
        return (losses * scale[...]).mean()

    case = head_case(head)
    assert {method.form for method in case.sites[0].methods} == {"recomputed"}
    case.check(case.tiled("recomputed", 8))


def test_a_batch_of_padding_alone_has_a_gradient_of_zero():
    def head(logits, data):
        return jnp.nan_to_num(entropy(logits, data["labels"]).mean(where=data["labels"] < 0))

    case = head_case(head)
    grads, _ = case.results(case.tiled("summed", 8))
    assert not any(np.any(g) for g in grads)


def test_a_head_after_a_checkpoint_around_the_whole_model():
    case = head_case(with_metrics, jax.checkpoint)
    case.check(case.tiled("summed", 8))


@pytest.mark.parametrize(("dtype", "form"), [("bfloat16", "summed"), ("float16", "recomputed")])
def test_a_head_in_half_precision(dtype, form):
    case = head_case(HEADS["z-loss"], rewrite=HalfPrecision(jnp.dtype(dtype)))
    assert case.sites[0].methods[0].form == form
    case.check(case.tiled(form, 8), 2e-2)


def test_a_maximum_with_a_gradient_takes_passes_that_count_its_ties():
    case = head_case(lambda logits, data: logits.max())
    assert [method.form for method in case.sites[0].methods] == ["staged"]


def gated(w, x):
    return x + (jax.nn.silu(x @ w["gate"]) * jax.nn.relu(x @ w["up"])) @ w["down"]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("length", [L, 40, B])
@pytest.mark.parametrize("layer", [gated, jax.checkpoint(gated)])
def test_an_mlp_in_a_scan_along_each_axis(layer, length):
    def loss(w, x, _):
        return jnp.mean(jax.lax.scan(lambda x, w: (layer(w, x), None), x, w)[0] ** 2)

    shapes = {"gate": (D, 40), "up": (D, 40), "down": (40, D)}
    weights = {name: normal(i, 3, *shape) / 6 for i, (name, shape) in enumerate(shapes.items())}
    case = Case(loss, weights, normal(4, B, L, D))
    case.check(case.tiled("recomputed", length // 3 or 1, length=length))


def test_rows_of_a_pair_tensor():
    def loss(w, x, _):
        pairs = jax.nn.relu((x @ w[0])[:, None] + (x @ w[1])[None])
        return jnp.sum(jnp.tanh(jnp.tanh(pairs @ w[2]).mean(1)))

    case = Case(loss, normal(0, 3, D, D), normal(1, L, D))
    program = case.tiled("recomputed", 4)
    case.check(program)
    assert case.widest(program) <= 4 * L * D


def random_loss(seed):
    """Widens, does random work along random axes, and narrows again."""
    rng = np.random.default_rng(seed)
    work = [
        lambda x, axis, key: jax.nn.softmax(x, axis),
        lambda x, axis, key: jnp.cumsum(x, axis) / 4,
        lambda x, axis, key: x - x.mean(axis, keepdims=True),
        lambda x, axis, key: jax.nn.gelu(x) * x.max(axis, keepdims=True),
        lambda x, axis, key: jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0),
        lambda x, axis, key: x * jnp.cos(jax.lax.broadcasted_iota(x.dtype, x.shape, axis)),
        lambda x, axis, key: jax.checkpoint(jnp.tanh)(x),
        lambda x, axis, key: jnp.flip(x, axis) + jax.lax.stop_gradient(x),
        lambda x, axis, key: 1e3 * clipped(x / 1e3),
        lambda x, axis, key: jax.nn.relu(x.reshape(-1, x.shape[-1])).reshape(x.shape),
    ]
    steps = [(work[rng.integers(len(work))], int(rng.choice([1, 2, 2]))) for _ in range(3)]
    end, power = rng.integers(3), int(rng.integers(1, 3))

    def loss(w, x, key):
        h = x @ w[0]
        for step, axis in steps:
            h = step(h, axis, key)
        narrow = [h @ w[1].T, jnp.sin(h).sum(1), jax.nn.logsumexp(h, 2)][end]
        return jnp.mean(jnp.sin(narrow)) ** power, narrow

    return loss


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("seed", range(24))
def test_random_programs_in_each_way(seed):
    case = Case(random_loss(seed), normal(0, 2, 3, 20), normal(1, 3, 13, 3), jax.random.key(0))
    (site,) = case.sites
    assert site.methods
    for method in site.methods[seed % 2 :: 2] or site.methods:
        sizes = [max(length // 3, 1) for length in method.lengths]
        case.check(case.tiled(method.form, *sizes, length=method.lengths[0]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(6))
def test_random_heads_that_read_each_other_and_a_ref(seed):
    def loss(w, _, x):
        draw = np.random.default_rng(seed).integers
        # It holds an integer, as JAX 0.10 cannot differentiate past a write of floats.
        ref, logits, narrow = jax.new_ref(jnp.int32(1)), [x @ table for table in w], [x[..., 0]]
        for action, i in zip(draw(5, size=10), draw(len(w), size=10), strict=True):
            other = narrow[draw(len(narrow))]
            if action == 0:
                ref[...] = 2 + jnp.argmax(other) % 3
            elif action == 1:
                narrow.append(other / ref[...])
            elif action == 2:
                narrow.append(jax.nn.logsumexp(logits[i], -1) / 8)
            else:
                logits[i] = jnp.tanh(logits[i] * other[..., None])
        return sum(jnp.mean(z**2) for z in logits) + narrow[-1].mean()

    weights = [normal(i, D, width) for i, width in enumerate((V, V, V - 10, 2 * V))]
    case = Case(loss, weights, (), normal(9, B, L, D))
    case.check(case.tiled("recomputed", 4, length=L))
