"""Computes one piece, on our kernels if it is theirs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from s2f_kernels.fused import fused_layers
from s2f_kernels.fusion.rules.layers import Residuals
from s2f_kernels.fusion.rules.lfa import SPECTRAL_ENERGY, Spectrum
from s2f_kernels.fusion.rules.planes import Index, picked
from s2f_kernels.fusion.tape.nodes import Kind, Node
from s2f_kernels.fusion.tape.pieces import Found, Piece, Stem
from s2f_kernels.ops.batch_norm.reference import Norm
from s2f_kernels.ops.fused_pass.layers import LOADED, POOLED, WRITTEN, Layer
from s2f_kernels.ops.gate.reference import Gate
from s2f_kernels.ops.spectral_energy.op import uses_kernel
from s2f_kernels.ops.spectral_energy.stock import weighted_magnitude
from s2f_kernels.ops.srm.op import srm
from s2f_kernels.ops.srm_conv.op import srm_conv


def launch(piece: Piece) -> Tensor:
    node = piece.node
    if piece.layers:
        return _chain(piece)
    if piece.stem is not None:
        weight, bias = picked(node.inputs[1], piece.stem.channels, 1), node.inputs[2]
        return srm_conv(_pixels(piece.stem), weight, bias)
    if piece.is_energy:
        return _energy(node)
    if piece.is_srm:
        return srm(_planes(node.meaning)[:, None]).view(node.shape)
    inputs = [_value(x) for x in node.inputs]
    if node.kind is Kind.NORM and node.meaning.training:
        return node.call(*inputs, *node.meaning[:2], momentum=node.meaning.momentum)
    return node.call(*inputs)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Node) else x


def _planes(residuals: Residuals) -> Tensor:
    """[N,H,W]. The same 30 filters on each of several channels see only their sum."""
    planes = [x.sum(1) if residuals.summed else x.flatten(0, 1) for x in residuals.sources]
    return planes[0] if len(planes) == 1 else torch.cat(planes)


def _pixels(stem: Stem) -> Tensor:
    with stem.residuals.modes.restored():
        return picked(_planes(stem.residuals.meaning), stem.planes).unflatten(0, stem.planes.shape)


def _chain(piece: Piece) -> Tensor:
    views = [_pixels(found.stem) for found in piece.layers if found.stem]
    layers = [
        _layer(found, view, found is piece.layers[-1]) for view, found in enumerate(piece.layers)
    ]
    if piece.join is not None and piece.join.meaning == "difference":
        layers[2] = layers[2].subtracting()
    if len(views) > 1:
        x = torch.stack(views, dim=1)
    else:
        x = views[0][:, None] if views else _value(piece.needs[0])
    planar = piece.node.meta.is_contiguous()
    return fused_layers(layers, x, piece.layers[0].conv.dtype, planar)


def _layer(found: Found, view: int, is_last: bool) -> Layer:
    (_, weight, conv_bias), statistics = found.conv.inputs, found.norm.meaning
    vectors = [conv_bias if conv_bias is None else conv_bias.contiguous(), *found.norm.inputs[1:3]]
    # The module has counted this batch already, so the kernel gets a counter of no consequence.
    tracks = statistics.training and statistics.mean is not None
    counter = weight.new_empty((), dtype=torch.int64) if tracks else None
    norm = Norm._make([*vectors, *statistics[:2], counter, statistics.eps, statistics.momentum])
    return Layer(
        picked(weight, found.stem.channels, 1) if found.stem else weight,
        norm,
        _gate(found.gain, *found.conv.shape[:2]) if found.gain else None,
        view if found.stem else None,
        *found.bounds,
        not statistics.training,
        statistics.group,
        POOLED if found.pooled else WRITTEN if is_last else LOADED,
        squashed=True,
        mixes=bool(statistics.group),
    )


def _gate(node: Node, batch: int, channels: int) -> Gate:
    gain, spectrum = node.meaning, node.meaning.spectrum
    paper, scale, groups = gain.squash == "relu", gain.scale, channels // gain.span
    mask = _bin_weights(spectrum, channels, gain.span if paper else None)
    if paper:
        scale *= gain.span * mask[0].numel()  # the kernel divides by it
    if gain.factor is None:
        weight = mask.new_ones(groups)
    else:
        index = np.empty(batch * groups, int)
        index[gain.places.ravel()] = gain.factor.places.ravel()
        weight = picked(gain.factor.tensor.flatten(), index[:groups])
    weight = weight if math.isclose(scale, 1) else weight.float() * scale
    return Gate(mask, weight.contiguous(), "paper" if paper else "release")


def _bin_weights(spectrum: Spectrum, channels: int, span: int | None = None) -> Tensor:
    """[G,H,W] for the shifted spectrum, where each serves `span` channels in turn."""
    factor, size = spectrum.factor, spectrum.source.shape[-2:]
    if factor is None:
        shape = channels // (span or channels), *size
        return torch.ones(shape, dtype=torch.float32, device=spectrum.source.device)
    index = factor.places.ravel()[:channels]
    weights = picked(
        factor.tensor.reshape(-1, *size), index[:: span or _longest_span(index)]
    ).float()
    weights = weights.abs() if factor.absolute else weights
    return weights if factor.shifted else torch.fft.fftshift(weights, (-2, -1))


def _longest_span(index: Index) -> int:
    return math.gcd(len(index), *(np.flatnonzero(np.diff(index)) + 1).tolist())


def _energy(node: Node) -> Tensor:
    gain, spectrum = node.meaning, node.meaning.spectrum
    source, index = _value(spectrum.source), spectrum.places
    batch = len(index) if index.ndim > 1 else 1
    if spectrum.factor is not None and (spectrum.factor.places != spectrum.factor.places[:1]).any():
        batch = 1
    planes = picked(source.reshape(-1, *source.shape[-2:]), index).unflatten(0, (batch, -1))
    planes = planes.contiguous()
    weighted_energy = SPECTRAL_ENERGY if uses_kernel(planes) else weighted_magnitude
    with torch.autocast(node.device.type, enabled=False):
        energy = weighted_energy(planes, _bin_weights(spectrum, planes.shape[1]))
    energy = energy.reshape(-1, gain.span).sum(1) if gain.span > 1 else energy
    return (energy * gain.scale).reshape(node.shape)
