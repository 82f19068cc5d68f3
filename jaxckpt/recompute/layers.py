"""Finds a program's layers: repeated modules, named scopes, and the iterations of scans."""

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
from jaxckpt.models.marks import parse_mark

Selector = type | str
TILED_SCOPE = "jaxckpt.tiled"


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of a module, named scope, jitted function or scan, and the nodes that it covers.

    A scan covers one node, and its children cover nodes of its body.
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
        for child in self.children:
            yield child
            yield from child.walk()

    def around(self, position: int) -> list[Scope]:
        """The scopes under this one that hold a node, outermost first. A scan is not entered."""
        index = bisect.bisect_right(self.children, position, key=lambda s: s.start) - 1
        if index < 0 or position >= self.children[index].stop:
            return []
        child = self.children[index]
        return [child] if child.iterations else [child, *child.around(position)]

    def path_at(self, position: int) -> str:
        return next((s.path for s in reversed(self.around(position)) if not s.jitted), self.path)


@dataclasses.dataclass(frozen=True)
class Layer:
    """Nodes `start` to `stop`, or one iteration of the scan at `start`.

    `parts` are then the ranges of the scan's body that the layer stands for.
    """

    path: str
    start: int
    stop: int
    iteration: int | None = None
    parts: tuple[tuple[int, int], ...] = ()


class Outline:
    """The scopes of a program, as a tree."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.root = Scope("", "", 0, len(program.nodes))
        _grow(self.root, program, Counter())

    def layers(self, selectors: Sequence[Selector] | None = None) -> tuple[Layer, ...]:
        """The layers that `selectors` name, or those found unaided, in the order they run."""
        if selectors is not None:
            tests = [_test_for(selector) for selector in selectors]
            for selector in selectors:
                if not self.has(selector):
                    raise ConfigError(self.no_match("layers=", selector))
            return self.matching(lambda scope: any(test(scope) for test in tests))
        scopes = _blocks(self.root) or _siblings(self.root, True) or _siblings(self.root, False)
        for i, (scope, following) in enumerate(itertools.pairwise(scopes)):
            # Activation functions and residual sums between two layers belong to the first.
            glue = self.program.nodes[scope.stop : following.start]
            if not scope.iterations and not any(n.scan or is_matmul(n) for n in glue):
                scopes[i] = dataclasses.replace(scope, stop=following.start)
        return tuple(layer for scope in scopes for layer in self._as_layers(scope, [scope]))

    def has(self, selector: Selector) -> bool:
        return any(map(_test_for(selector), self.root.walk()))

    def matching(self, test: Callable[[Scope], bool]) -> tuple[Layer, ...]:
        """The outermost scopes that pass `test`. One inside a scan is a layer in each iteration."""

        def search(parent: Scope) -> Iterator[Layer]:
            for scope in parent.children:
                if test(scope):
                    yield from self._as_layers(scope, [scope])
                elif not scope.iterations:
                    yield from search(scope)
                elif inner := list(_outermost(scope, test)):
                    yield from self._as_layers(scope, inner)

        return tuple(search(self.root))

    def glob(self, pattern: str, layers: Sequence[Layer]) -> tuple[Layer, ...]:
        """The `layers` that a pattern matches or, if there are none, the scopes that it does."""
        matched = tuple(layer for layer in layers if _matches(pattern, layer.path))
        return matched or self.matching(_test_for(pattern))

    def no_match(self, where: str, selector: object, layers: Iterable[Layer] = ()) -> str:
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

    def _as_layers(self, scope: Scope, parts: Sequence[Scope]) -> Iterator[Layer]:
        if not scope.iterations:
            yield Layer(scope.path or scope.kind, scope.start, scope.stop)
            return
        size = len(self.program.nodes[scope.start].bodies[0].nodes)
        ranges = tuple((0, size) if part is scope else (part.start, part.stop) for part in parts)
        for i in range(scope.iterations):
            yield Layer(f"{scope.path}/{i}", scope.start, scope.stop, i, ranges)


HOW_TO_NAME = (
    "It has no modules, scans or named scopes. Pass the model as an argument, or put each layer "
    'under `with jax.named_scope(f"layer_{i}")`.'
)


def path_of(frames: Iterable[Frame]) -> str:
    """That of the innermost module or named scope among `frames`."""
    path = ""
    for frame in (f for f in frames if not (f.jitted or _is_incidental(f))):
        own, kind = parse_mark(frame.name) or ("?", frame.name)
        path = _join(path, kind) if own == "?" else own
    return path


def _grow(root: Scope, program: Program, taken: Counter[str]) -> None:
    """Adds the scopes of `program` under `root`. A path that recurs gets a number: `block#1`."""

    def open_scope(parent: Scope, path: str, kind: str, position: int, jitted: bool) -> Scope:
        count = taken[path]
        taken[path] += 1
        scope = Scope(f"{path}#{count}" if count and path else path, kind, position, position)
        scope.jitted = jitted
        parent.children.append(scope)
        return scope

    frames: list[Frame] = []
    stack = [root]
    for position, node in enumerate(program.nodes):
        hidden, has_parts = _inside_checkpoint(node)
        wanted = [frame for frame in node.frames if not _is_incidental(frame)] + hidden
        shared = 0
        while shared < min(len(frames), len(wanted)) and frames[shared] is wanted[shared]:
            shared += 1
        del frames[shared:], stack[shared + 1 :]
        for frame in wanted[shared:]:
            base = next((s.path for s in reversed(stack) if not s.jitted), "")
            path, kind = parse_mark(frame.name) or (_join(base, frame.name), _family(frame.name))
            path = _join(base, kind) if path == "?" else path
            stack.append(open_scope(stack[-1], path, kind, position, frame.jitted))
            frames.append(frame)
        product = is_matmul(node)
        for scope in stack[1:]:
            scope.stop = position + 1
            scope.has_matmul |= product
        stack[-1].has_hidden_parts |= has_parts
        if node.scan and node.scan.body.nodes and all(f.name != TILED_SCOPE for f in frames):
            base = next((s.path for s in reversed(stack) if not s.jitted), "")
            scan = open_scope(stack[-1], _join(base, "scan"), "scan", position, False)
            scan.stop, scan.iterations, scan.has_matmul = position + 1, node.scan.length, product
            _grow(scan, node.scan.body, taken)


def _inside_checkpoint(node: Node) -> tuple[list[Frame], bool]:
    """The scopes that fill a checkpoint of the user's own, and whether they have scopes in turn."""
    if node.is_a(Op.COND) and all(
        [n.is_a(Op.CHECKPOINT) for n in body.nodes] == [True] for body in node.bodies
    ):
        node = node.bodies[0].nodes[0]  # On a CPU, `remat` may put its checkpoint in a branch.
    if not node.is_a(Op.CHECKPOINT):
        return [], False
    stacks = [
        [frame for frame in inner.frames if not _is_incidental(frame)]
        for inner in node.bodies[0].nodes
        if is_matmul(inner)
    ]
    shared = list(itertools.takewhile(lambda same: len(set(same)) == 1, zip(*stacks, strict=False)))
    frames = [Frame(same[0].name, same[0].jitted) for same in shared]
    return frames or [Frame("checkpoint", jitted=True)], any(len(s) > len(shared) for s in stacks)


def _is_incidental(frame: Frame) -> bool:
    """Whether JAX made the frame itself, as it does for `einsum` and for its own helpers."""
    return "->" in frame.name or (frame.jitted and frame.name.startswith("_"))


def _join(base: str, name: str) -> str:
    return f"{base}/{name}" if base else name


def _family(name: str) -> str:
    return re.sub(r"[\W_]*\d+", "", name) or "layer"


def _matches(pattern: str, path: str) -> bool:
    """A pattern matches a whole path or its last parts, and every call of a shared module."""
    paths = (path, path.partition("#")[0]) if path else ()
    return any(fnmatch.fnmatchcase(p, glob) for p in paths for glob in (pattern, f"*/{pattern}"))


def _test_for(selector: Selector) -> Callable[[Scope], bool]:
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
    for scope in parent.children:
        if test(scope) or (scope.iterations and any(map(test, scope.walk()))):
            yield scope
        elif not scope.iterations:
            yield from _outermost(scope, test)


def _is_composite(scope: Scope) -> bool:
    """Whether a scope is made of modules or scopes, and not only of operations."""
    return scope.has_hidden_parts or any(
        child.has_matmul and (not child.jitted or _is_composite(child)) for child in scope.children
    )


def _blocks(parent: Scope) -> list[Scope]:
    """The outermost composite scopes that repeat, and scans."""
    kinds = Counter(s.kind for s in parent.children if _is_composite(s) and not s.iterations)
    repeated = [s for s in parent.children if kinds[s.kind] > 1 and _is_composite(s)]
    found: list[Scope] = []
    for scope in parent.children:
        if scope.iterations:
            found += [scope] if scope.iterations > 1 else []
            continue
        inner = _blocks(scope)
        if scope in repeated:
            longer_scans = [s for s in inner if s.iterations > len(repeated) and s.has_matmul]
            found += inner if longer_scans or _only_holds(scope, inner) else [scope]
        elif inner or not repeated or not _is_composite(scope):
            found += inner
        elif repeated[0].start < scope.start < repeated[-1].start:  # A U-Net's middle block.
            found.append(scope)
    return [scope for scope in found if scope.has_matmul] or found


def _only_holds(scope: Scope, blocks: Sequence[Scope]) -> bool:
    """Whether a scope does nothing but call blocks of one kind, as a ResNet's stage does."""
    covered = sum(block.stop - block.start for block in blocks)
    return len({block.kind for block in blocks}) == 1 and covered == scope.stop - scope.start


def _siblings(parent: Scope, with_matmul: bool) -> list[Scope]:
    """The first level with several scopes: those of a kind that repeats, or else all."""
    scopes = [s for s in parent.children if (s.has_matmul if with_matmul else not s.jitted)]
    if len(scopes) == 1:
        return _siblings(scopes[0], with_matmul) if not scopes[0].iterations else []
    kinds = Counter(scope.kind for scope in scopes)
    return [scope for scope in scopes if kinds[scope.kind] > 1] or scopes
