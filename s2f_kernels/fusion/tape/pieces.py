"""Cuts the calls that were put off into pieces: fused chains, and single calls of PyTorch's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from s2f_kernels.fusion.rules.planes import Index, is_in_order
from s2f_kernels.fusion.tape.nodes import Kind, NearMiss, Node, ancestry, is_a
from s2f_kernels.ops.dispatch import family
from s2f_kernels.ops.srm.bank import FILTERS
from s2f_kernels.patterns import NO_ACTIVATION, RELU

_INTERRUPTED = "is needed by something else too, such as a hook or a skip connection"


class Stem(NamedTuple):
    """How a conv's input is made of SRM's residuals."""

    residuals: Node
    planes: Index  # [B,C] of the sources' planes
    channels: Index  # for each of our 30·C residuals, the conv's input channel
    skipped: list[Node]


class Found(NamedTuple):
    """A conv, its BatchNorm, and whatever of an activation, LFA and a pool follows them."""

    conv: Node
    norm: Node
    bounds: tuple[float, float]
    gain: Node | None
    pooled: bool
    stem: Stem | None
    nodes: list[Node]


@dataclass
class Piece:
    """Computes `node`. With no `skipped` nodes and no stem, it is that node's own call."""

    node: Node
    needs: list[Any]
    skipped: list[Node] = field(default_factory=list)
    layers: list[Found] = field(default_factory=list)
    join: Node | None = None
    stem: Stem | None = None
    why_not: str = ""

    @property
    def is_srm(self) -> bool:
        return self.node.kind is Kind.RESIDUALS and not self.node.parents

    @property
    def is_energy(self) -> bool:
        return self.node.kind is Kind.ENERGY and bool(self.skipped)

    @property
    def filters(self) -> bool:
        """Whether it has SRM or the spectrum, on which our kernels gain most."""
        return bool(self.stem or self.is_srm or self.is_energy or any(x.stem for x in self.layers))

    @property
    def is_ours(self) -> bool:
        return bool(self.layers) or self.filters


def pieces_for(roots: list[Node]) -> list[Piece]:
    """In the order in which the model made its calls."""
    while True:
        pieces: dict[Node, Piece] = {}
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            if isinstance(node, Node) and node.value is None and node not in pieces:
                pieces[node] = _piece_for(node)
                waiting += pieces[node].needs
        unsafe = [node for piece in pieces.values() for node in _unsafe_to_skip(piece, pieces)]
        if not unsafe:
            return sorted(pieces.values(), key=lambda piece: piece.node.key)
        for node in unsafe:
            node.wanted = True


def _unsafe_to_skip(piece: Piece, pieces: dict[Node, Piece]) -> Iterator[Node]:
    """Of the tensors that the model holds, those that must not be made up later on their own."""
    held = [node for node in piece.skipped if node.is_held]
    bases = Counter(map(_base_of, (piece.node, *held)))
    for node in held:
        shares_memory = bases[_base_of(node)] > 1
        if shares_memory and (node.requires_grad or _base_of(node) is _base_of(piece.node)):
            yield node
        elif node.requires_grad and (node in pieces or _base_of(node) in pieces):
            yield node  # its gradient would miss this piece's share


def _base_of(node: Node) -> Node:
    while node.is_view and node.parents:
        node = node.parents[0]
    return node


def _piece_for(node: Node) -> Piece:
    try:
        if node.kind is Kind.ENERGY:
            source = node.meaning.spectrum.source
            skipped = ancestry(node, stop=source)[1:]
            _require_shareable(node, skipped, "the spectrum", source)
            return Piece(node, [source], skipped)
        if node.kind is Kind.CONV and (stem := _stem_of(node)):
            return Piece(node, [], stem.skipped, stem=stem)
        if node.kind in (Kind.NORM, Kind.CLAMP, Kind.GATED, Kind.POOL, Kind.VIEW):
            return _chain_to(node)
    except NearMiss as miss:
        return Piece(node, node.parents, why_not=str(miss))
    lone = "no BatchNorm alone follows a 3×3 conv" if node.kind is Kind.CONV else ""
    if node.kind is Kind.SPECTRUM and not node.uses:
        lone = "a spectrum is used for something other than its masked magnitude's sum"
    return Piece(node, node.parents, why_not=lone)


def _chain_to(end: Node) -> Piece:
    if (last := _layer_to(end)) is None:
        return Piece(end, end.parents)
    if end.dtype != last.conv.dtype:
        raise NearMiss("LFA's gain changes the dtype")
    piece = Piece(end, [], last.nodes[1:], [last])
    while piece.layers[0].stem is None:
        first = piece.layers[0]
        before = first.conv.inputs[0]
        joined = is_a(before, Kind.JOIN)
        try:
            found = [_layer_to(x) for x in (before.inputs if joined else [before])]
            layers = [layer for layer in found if layer is not None]
            if len(layers) < len(found):
                raise NearMiss("a joined branch does not end in a layer that we fuse" * joined)
            if joined:
                _require_alike(layers)
            nodes = [before] * joined + [node for layer in layers for node in layer.nodes]
            if layers[0].conv.dtype != first.conv.dtype:
                raise NearMiss("the joined branches have another dtype")
            _require_private(first.conv, nodes, "a layer's output")
        except NearMiss as miss:
            piece.needs, piece.why_not = [before], str(miss) * joined
            break
        piece.layers[:0], piece.join = layers, before if joined else None
        piece.skipped += nodes
    for layer in piece.layers:
        piece.skipped += layer.stem.skipped if layer.stem else []
    return piece


def _layer_to(end: Any) -> Found | None:
    node, gain, bounds = end, None, NO_ACTIVATION
    if pooled := is_a(node, Kind.POOL):
        node = node.inputs[0]
    if (
        is_a(product := _behind_views(node), Kind.GATED)
        and product.shape.numel() == node.shape.numel()
    ):
        node, gain = _behind_views(product.inputs[0]), product.inputs[1]
    activation = node
    if is_a(node, Kind.CLAMP):
        node, bounds = node.inputs[0], node.meaning
    if not is_a(node, Kind.NORM) or not is_a(conv := node.inputs[0], Kind.CONV):
        return None
    nodes = ancestry(end, stop=conv.inputs[0])
    try:
        stem = _stem_of(conv)
    except NearMiss:
        if end.kind is Kind.NORM:  # said once, and not for each call that follows
            raise
        return None
    if gain is not None:
        if (end.inputs[0] if pooled else end).shape != conv.shape:
            return None
        if stem is None or bounds != RELU:
            raise NearMiss("LFA's gain is fused only after SRM, a conv, BatchNorm and ReLU")
        _require_gate(gain, activation, product)
    _require_private(end, nodes[1:], "a tensor inside a layer")
    return Found(conv, node, bounds, gain, pooled, stem, nodes)


def _behind_views(x: Any) -> Any:
    while is_a(x, Kind.VIEW):
        x = x.inputs[0]
    return x


def _require_private(user: Node, nodes: list[Node], what: str) -> None:
    """Nothing but these nodes and `user` may need any of them."""
    uses = Counter(parent for node in (user, *nodes) for parent in node.parents)
    if any(node.wanted or node.uses != uses[node] for node in nodes) or len(set(nodes)) < len(
        nodes
    ):
        raise NearMiss(f"{what} {_INTERRUPTED}")
    for node in nodes:
        computes = node.kind in (Kind.CONV, Kind.NORM)
        if node.modes.grad != user.modes.grad or (computes and node.modes != user.modes):
            raise NearMiss("autocast or no_grad begins or ends inside a chain of layers")


def _require_shareable(user: Node, nodes: list[Node], what: str, source: Any = None) -> None:
    """These have no side effect, so each of their users may skip them."""
    computed = [x for node in (user, *nodes) for x in node.parents if x.value is not None]
    if any(node.wanted for node in nodes) or any(x is not source for x in computed):
        raise NearMiss(f"{what} {_INTERRUPTED}")
    if any(node.modes.grad != user.modes.grad and node.has_history for node in nodes):
        raise NearMiss("no_grad begins or ends inside a chain of layers")


def _stem_of(conv: Node) -> Stem | None:
    residuals = conv.meaning or conv.inputs[0]
    if not is_a(residuals, Kind.RESIDUALS):
        return None
    skipped = ancestry(conv)[1:]
    _require_shareable(conv, skipped, "SRM's output")
    index = residuals.meaning.places
    channels = np.argsort(index[0], kind="stable")
    if index.shape[1] % FILTERS == 0 and len({x.shape[2:] for x in residuals.meaning.sources}) == 1:
        by_plane = index[:, channels].reshape(len(index), -1, FILTERS)
        planes = by_plane[..., 0] // FILTERS
        if np.array_equal(by_plane, planes[..., None] * FILTERS + np.arange(FILTERS)):
            return Stem(residuals, planes, channels, skipped)
    raise NearMiss("the conv after SRM does not take all 30 residuals of each plane")


def _require_gate(gain: Node, activation: Node, product: Node) -> None:
    """The kernels know the paper's gain, and that of the authors' code."""
    meaning, (batch, channels) = gain.meaning, activation.shape[:2]
    spectrum, planes = meaning.spectrum, batch * channels
    if not is_a(gain, Kind.GAIN) or not meaning.squash:
        raise NearMiss("LFA's gain does not end in a sigmoid or a ReLU")
    if _behind_views(spectrum.source) is not activation or not is_in_order(spectrum.places, planes):
        raise NearMiss("LFA's gain does not come from the spectrum of what it multiplies")
    shape = (*product.shape[:-2], 1, 1)
    applied = np.broadcast_to(meaning.places, shape).ravel()
    if channels % meaning.span or not np.array_equal(applied, np.arange(planes) // meaning.span):
        raise NearMiss("LFA's gain multiplies other channels than it comes from")
    if meaning.span > 1 and meaning.squash == "sigmoid":
        raise NearMiss("LFA's gain is a sigmoid for each group, not for each channel")
    for factor, spread in ((spectrum.factor, spectrum.places.shape), (meaning.factor, shape)):
        if factor is not None:
            rows = np.broadcast_to(factor.places, spread).reshape(batch, channels)
            spans = rows.reshape(-1, meaning.span)
            if (rows != rows[0]).any() or (spans != spans[:, :1]).any():
                raise NearMiss("LFA's weights differ between images, or within a group")


def _require_alike(layers: list[Found]) -> None:
    first = layers[0]
    if any(layer.stem is None or layer.pooled for layer in layers):
        raise NearMiss("a join is fused only straight after SRM's layers")
    if len({(layer.bounds, layer.conv.inputs[1].shape) for layer in layers}) > 1:
        raise NearMiss("the joined branches differ in their activation or their input")
    if len(layers) > 2 and family(first.conv.device) != "cpu":
        raise NearMiss("a GPU joins at most two branches")
