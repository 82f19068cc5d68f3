"""Finds a program's layers: repeated modules, named scopes, and the iterations of scans.

Strategies such as `Uniform` count layers, but a trace is a flat list of operations. Each operation
does carry its name stack, in which the calls of modules are marked. This module builds the tree of
calls from those stacks, and takes the outermost calls that repeat as the layers.
"""

from __future__ import annotations

import bisect
import dataclasses
import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxckpt.cost.operations import is_matmul
from jaxckpt.errors import ConfigError
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Frame, Node, Program
from jaxckpt.ir.splice import common_prefix
from jaxckpt.models.marks import parse_mark

# One entry of the user's `layers=`: a module class, or a glob of paths.
Selector = type | str
# The scope of a `jaxckpt.tiled` call. Its scan runs over tiles, which are no layers.
TILED_SCOPE = "jaxckpt.tiled"


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of a module, named scope, jitted function or scan, and the nodes that it covers.

    A scan covers one node, and its children cover nodes of its body.

    Attributes:
        path: The name by which the user selects it, such as `blocks/3/attention`.
        kind: The module's class name, or the scope's name without its numbers.
        has_hidden_parts: Whether it holds a checkpoint of the user's, with more scopes inside.
        iterations: The length if it is a scan, and otherwise 0.
    """

    path: str
    kind: str
    start: int
    stop: int
    children: list[Scope] = dataclasses.field(default_factory=list)
    jitted: bool = False
    has_matmul: bool = False
    has_hidden_parts: bool = False
    iterations: int = 0

    def walk(self) -> Iterator[Scope]:
        """Yields every scope below this one, parents first."""
        for child in self.children:
            yield child
            yield from child.walk()

    def around(self, position: int) -> list[Scope]:
        """Returns the scopes below this one that hold the node at `position`, outermost first.

        The list ends at a scan, whose children count positions in its body.
        """
        index = bisect.bisect_right(self.children, position, key=lambda s: s.start) - 1
        if index < 0 or position >= self.children[index].stop:
            return []
        child = self.children[index]
        return [child] if child.iterations else [child, *child.around(position)]

    def path_at(self, position: int) -> str:
        """Returns the path of the innermost module or named scope around the node at `position`."""
        return next((s.path for s in reversed(self.around(position)) if not s.jitted), self.path)


@dataclasses.dataclass(frozen=True)
class LayerRange:
    """One layer: the nodes from `start` to `stop`, or one `iteration` of the scan at `start`.

    For an iteration, `parts` holds the ranges of nodes in the scan's body that make up the layer.
    """

    path: str
    start: int
    stop: int
    iteration: int | None = None
    parts: tuple[tuple[int, int], ...] = ()


class ScopeTree:
    """The tree of a program's scopes, from which its layers are chosen."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.root = Scope("", "", 0, len(program.nodes))
        _grow(self.root, program, Counter())

    def layers(
        self, selectors: Sequence[Selector] | None = None, *, with_glue: bool = True
    ) -> tuple[LayerRange, ...]:
        """Returns the layers that `selectors` name, in the order in which they run.

        Without selectors the layers are found automatically, and `with_glue` extends each over the
        light work that follows it. A selector that matches nothing raises a `ConfigError`.
        """
        if selectors is not None:
            tests = [_test_for(selector) for selector in selectors]
            for selector in selectors:
                if not self.has(selector):
                    raise ConfigError(self.no_match("layers=", selector))
            return self._matching(lambda scope: any(test(scope) for test in tests))
        scopes = _blocks(self.root) or _siblings(self.root) or _siblings(self.root, any_named=True)
        for i, (scope, following) in enumerate(itertools.pairwise(scopes)):
            # Activation functions and residual sums between two layers belong to the first.
            glue = self.program.nodes[scope.stop : following.start]
            if with_glue and not (scope.iterations or any(n.scan or is_matmul(n) for n in glue)):
                scopes[i] = dataclasses.replace(scope, stop=following.start)
        return tuple(layer for scope in scopes for layer in self._as_layers(scope))

    def has(self, selector: Selector) -> bool:
        """Returns whether `selector` matches any scope."""
        return any(map(_test_for(selector), self.root.walk()))

    def _matching(self, test: Callable[[Scope], bool]) -> tuple[LayerRange, ...]:
        """Returns the outermost scopes that pass `test`, as layers.

        A scope inside a scan gives a layer for each iteration.
        """
        layers: list[LayerRange] = []
        for scope in _outermost(self.root, test):
            layers += self._as_layers(scope, [] if test(scope) else [*_outermost(scope, test)])
        return tuple(layers)

    def glob(self, pattern: str, layers: Sequence[LayerRange]) -> tuple[LayerRange, ...]:
        """Returns the `layers` that `pattern` matches or, if there are none, the scopes it does."""
        matched = tuple(layer for layer in layers if _matches(pattern, layer.path))
        return matched or self._matching(_test_for(pattern))

    def no_match(self, where: str, selector: object, layers: Iterable[LayerRange] = ()) -> str:
        """Returns the message for a selector that matches nothing, with what would match.

        `where` names the argument in which the user gave the selector.
        """
        scopes = [scope for scope in self.root.walk() if not scope.jitted]
        if isinstance(selector, type):
            what, names = "classes", [scope.kind for scope in scopes]
        else:
            scopes.sort(key=lambda scope: scope.path.count("/"))
            what, names = "paths", [*(layer.path for layer in layers), *(s.path for s in scopes)]
        names = [name for name in dict.fromkeys(names) if name]
        listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if names[30:] else "")
        shown = selector.__name__ if isinstance(selector, type) else repr(selector)
        known = f"The {what} that it has: {listed}." if names else HOW_TO_NAME
        return f"{shown} in {where} matches nothing in this call. {known}"

    def _as_layers(self, scope: Scope, parts: Sequence[Scope] = ()) -> Iterator[LayerRange]:
        """Yields a scope as one layer, or a scan as one for each iteration.

        `parts` are the scopes in the scan's body that a layer covers. By default it covers all.
        """
        if not scope.iterations:
            yield LayerRange(scope.path or scope.kind, scope.start, scope.stop)
            return
        size = len(self.program.nodes[scope.start].bodies[0].nodes)
        ranges = tuple((part.start, part.stop) for part in parts) or ((0, size),)
        for i in range(scope.iterations):
            yield LayerRange(f"{scope.path}/{i}", scope.start, scope.stop, i, ranges)


HOW_TO_NAME = (
    "It has no modules, scans or named scopes. Pass the model as an argument, or put each layer "
    'under `with jax.named_scope(f"layer_{i}")`.'
)


def path_of(frames: Iterable[Frame]) -> str:
    """Returns the path of the innermost module or named scope among `frames`."""
    path = ""
    for frame in (f for f in _own_frames(frames) if not f.jitted):
        own, kind = parse_mark(frame.name) or ("?", frame.name)
        path = _join(path, kind) if own == "?" else own
    return path


def _grow(root: Scope, program: Program, taken: Counter[str]) -> None:
    """Adds the scopes of `program` under `root`.

    `taken` counts the paths so far. A path that recurs gets a number, as in `block#1`.
    """
    # The scopes that are open, and the frame behind each but the root.
    frames: list[Frame] = []
    stack = [root]

    def below(name: str) -> str:
        return _join(next((s.path for s in reversed(stack) if not s.jitted), ""), name)

    def open_scope(path: str, kind: str, position: int, jitted: bool = False) -> Scope:
        unique = f"{path}#{taken[path]}" if taken[path] and path else path
        taken[path] += 1
        stack[-1].children.append(Scope(unique, kind, position, position + 1, jitted=jitted))
        return stack[-1].children[-1]

    for position, node in enumerate(program.nodes):
        hidden, has_parts = _inside_checkpoint(node)
        wanted = _own_frames(node.frames) + hidden
        shared = len(common_prefix([frames, wanted]))
        del stack[shared + 1 :]
        frames = wanted
        for frame in wanted[shared:]:
            # A module that has no path in the model is marked with "?".
            path, kind = parse_mark(frame.name) or (below(frame.name), _family(frame.name))
            path = below(kind) if path == "?" else path
            stack.append(open_scope(path, kind, position, frame.jitted))
        has_matmul = is_matmul(node)
        for scope in stack[1:]:
            scope.stop = position + 1
            scope.has_matmul |= has_matmul
        stack[-1].has_hidden_parts |= has_parts
        if node.scan and node.scan.body.nodes and all(f.name != TILED_SCOPE for f in frames):
            scan = open_scope(below("scan"), "scan", position)
            scan.iterations, scan.has_matmul = node.scan.length, has_matmul
            _grow(scan, node.scan.body, taken)


def _inside_checkpoint(node: Node) -> tuple[list[Frame], bool]:
    """Looks into a checkpoint of the user's own, which hides the scopes of its operations.

    It returns the frames that all its matmuls share, and whether any lies in a further scope. Any
    other node has no such frames.
    """
    branches = ([n.is_a(Op.CHECKPOINT) for n in body.nodes] for body in node.bodies)
    if node.is_a(Op.COND) and all(branch == [True] for branch in branches):
        node = node.bodies[0].nodes[0]  # On a CPU, `remat` may put its checkpoint in a branch.
    if not node.is_a(Op.CHECKPOINT):
        return [], False
    stacks = [_own_frames(inner.frames) for inner in node.bodies[0].nodes if is_matmul(inner)]
    shared = common_prefix(stacks)
    frames = [Frame(frame.name, frame.jitted) for frame in shared]
    return frames or [Frame("checkpoint", jitted=True)], any(len(s) > len(shared) for s in stacks)


def _own_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Drops the frames that JAX makes itself, for `einsum` and for its private helpers."""
    return [f for f in frames if not ("->" in f.name or (f.jitted and f.name.startswith("_")))]


def _join(base: str, name: str) -> str:
    return f"{base}/{name}" if base else name


def _family(name: str) -> str:
    """Returns a scope's name without its numbers, which is the same for `block_0` and `block_1`."""
    return re.sub(r"[\W_]*\d+", "", name) or "layer"


def _matches(pattern: str, path: str) -> bool:
    """Returns whether a glob matches a whole path or its last parts, with or without its `#1`."""
    paths = (path, path.partition("#")[0]) if path else ()
    return any(fnmatch.fnmatchcase(p, glob) for p in paths for glob in (pattern, f"*/{pattern}"))


def _test_for(selector: Selector) -> Callable[[Scope], bool]:
    """Returns a test of whether a scope matches `selector`. A class matches its subclasses too."""
    if isinstance(selector, str):
        return lambda scope: _matches(selector, scope.path)
    names, classes = set(), [selector]
    while classes:
        names.add(classes[-1].__name__)
        classes += type.__subclasses__(classes.pop())
    # linen's transforms put their own name before the class's.
    lifted = re.compile(f"(?:Scan|Checkpoint|Remat|Vmap|Jit)*(?:{'|'.join(map(re.escape, names))})")
    return lambda scope: bool(lifted.fullmatch(scope.kind))


def _outermost(parent: Scope, test: Callable[[Scope], bool]) -> Iterator[Scope]:
    """Yields the outermost scopes below `parent` that pass `test`, or are scans around such."""
    for scope in parent.children:
        if test(scope) or (scope.iterations and any(map(test, scope.walk()))):
            yield scope
        elif not scope.iterations:
            yield from _outermost(scope, test)


def _is_composite(scope: Scope) -> bool:
    """Returns whether a scope is made of modules or scopes, and not only of operations."""
    return scope.has_hidden_parts or any(
        child.has_matmul and (not child.jitted or _is_composite(child)) for child in scope.children
    )


def _blocks(parent: Scope) -> list[Scope]:
    """Returns the outermost composite scopes that repeat below `parent`, and the scans."""
    kinds = Counter(s.kind for s in parent.children if _is_composite(s) and not s.iterations)
    repeated = [s for s in parent.children if kinds[s.kind] > 1 and _is_composite(s)]
    found: list[Scope] = []
    for scope in parent.children:
        if scope.iterations:
            found += [scope] if scope.iterations > 1 else []
            continue
        inner = _blocks(scope)
        if scope in repeated:
            # In a few recurrent layers, the many time steps are the better layers.
            longer_scans = [s for s in inner if s.iterations > len(repeated) and s.has_matmul]
            found += inner if longer_scans or _only_holds(scope, inner) else [scope]
        elif inner or not repeated or not _is_composite(scope):
            found += inner
        elif repeated[0].start < scope.start < repeated[-1].start:  # A U-Net's middle block.
            found.append(scope)
    return [scope for scope in found if scope.has_matmul] or found


def _only_holds(scope: Scope, blocks: Sequence[Scope]) -> bool:
    """Returns whether a scope only calls `blocks` of one kind, as a ResNet's stage does."""
    covered = sum(block.stop - block.start for block in blocks)
    return len({block.kind for block in blocks}) == 1 and covered == scope.stop - scope.start


def _siblings(parent: Scope, any_named: bool = False) -> list[Scope]:
    """Returns the scopes of the first level that has several: those that repeat, or else all.

    Only scopes with a matmul count, or with `any_named` all modules and named scopes.
    """
    scopes = [s for s in parent.children if (not s.jitted if any_named else s.has_matmul)]
    if len(scopes) == 1:
        return _siblings(scopes[0], any_named) if not scopes[0].iterations else []
    kinds = Counter(scope.kind for scope in scopes)
    return [scope for scope in scopes if kinds[scope.kind] > 1] or scopes
