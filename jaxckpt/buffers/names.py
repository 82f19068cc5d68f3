"""Reads the module, the pass and the primitive from the name that JAX gives an operation.

Such a name is like `jit(step)/transpose(jvp(blocks/0<Block>))/checkpoint/tanh`: JAX's
transformations and control flow, the named scopes, and then the primitive.
"""

import functools
import itertools
import re
from typing import Literal, NamedTuple

from jaxckpt.models.marks import parse_mark

Phase = Literal["argument", "result", "constant", "forward", "recomputed", "backward", "update"]

# The scope of a planned gradient. Both of its passes run in the forward rule of a `custom_vjp`.
_PLANNED = "jaxckpt.gradient"
_CALL = re.compile(r"\b(?:p?jit|xla_pmap)\([^()]*\)")
_TOKEN = re.compile(r"\b(?:jvp|transpose|vmap|pmap|remat|custom_[a-z_]+)\(|[()/]|[^()/]+")
# The scopes that JAX adds for control flow and for each `einsum`, Equinox's, and our own.
_INTERNAL = re.compile(
    r"while|body|cond|body_pred|branch_\d+_fun|(closed_|core_)?call|checkpoint|remat\d?|shard_map"
    r"|rematted_computation|custom_(jvp|vjp)_call\w*|(jaxckpt|eqx)[._].*|[\w.,… ]*->[\w.… ]*"
)


class OpName(NamedTuple):
    """The parts of a name. `phase` is None outside any derivative."""

    module: str
    phase: Phase | None
    operation: str


@functools.lru_cache(maxsize=2**14)
def parse_name(name: str) -> OpName:
    """Splits an operation's name. Of several that XLA has merged, the first counts."""
    # XLA joins names as `a;b`, and those of combined collectives as `prefix/(a:b)`.
    first = re.sub(r"(^|/)\(([^:]*):.*\)$", r"\1\2", re.split(r";(?=p?jit\()", name)[0])
    scopes, _, primitive = first.rpartition("/")
    words = _words(_CALL.sub("", scopes))
    own = [word for word in words if not (word.endswith("(") or _INTERNAL.fullmatch(word))]
    own = _without_repeats(own) if "transpose(" in words or _PLANNED in words else own
    return OpName(_module(own), _phase(words), _CALL.sub("call", primitive))


def _words(scopes: str) -> list[str]:
    """Lists the scopes, and each outermost transformation as "jvp(" or "transpose("."""
    words = [""]
    opened: list[str] = []
    for token in _TOKEN.findall(scopes):
        if token.endswith("(") and token != "(":
            if "transpose(" not in opened:
                words += [token, ""]
            opened.append(token)
        elif token == "/" or (token == ")" and opened and opened.pop() != "("):
            words.append("")
        else:
            opened += [token] if token == "(" else []
            words[-1] += token
    return list(filter(None, words))


def _phase(words: list[str]) -> Phase | None:
    phase: Phase | None = None
    is_linearized_again = is_in_backward_loop = False
    for word, following in itertools.pairwise([*words, ""]):
        if word == "jvp(" and following == _PLANNED:
            continue
        if word == "transpose(":
            phase, is_linearized_again, is_in_backward_loop = "backward", False, False
        elif word == "body":
            is_in_backward_loop = phase == "backward"
        elif word == "rematted_computation":
            phase = "recomputed"
        elif word == "jvp(":
            # The backward loop over tiles calls `jax.vjp`, which repeats their forward pass.
            phase, is_linearized_again = phase or "forward", is_in_backward_loop
        elif word == "checkpoint":  # Its backward pass repeats the forward pass's name.
            is_linearized_again = False
    return "recomputed" if is_linearized_again else phase


def _module(scopes: list[str]) -> str:
    """Joins the path of the innermost marked module and the scopes inside it.

    A mark holds a module's whole path, so what comes before the last one is dropped.
    """
    path: list[str] = []
    pending: list[str] = []
    for scope in scopes:
        if (mark := parse_mark(scope)) is None:
            pending.append(scope)
            continue
        name, kind = mark
        if name == "?":
            path = [*(x for x in path if x != kind), *pending, kind]
        else:
            path = [*pending, name] if name else [*pending, f"<{kind}>"]
        pending = []
    return "/".join([*path, *pending])


def _without_repeats(path: list[str]) -> list[str]:
    """Drops the first scopes where they come again at once, as in a checkpoint or a tile loop."""
    for length in range(len(path) // 2, 0, -1):
        if path[:length] == path[length : 2 * length]:
            return _without_repeats(path[length:])
    return path
