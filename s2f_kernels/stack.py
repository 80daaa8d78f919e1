"""A Sequential that sends its chains of conv, BatchNorm, activation and pool to the fused pass."""

from typing import Any

from torch import Tensor, nn

from s2f_kernels._torch import has_global_hooks
from s2f_kernels.checks import NARROW
from s2f_kernels.fused import fused_layers, layer_of
from s2f_kernels.ops.dispatch import family, result_dtype, serves
from s2f_kernels.ops.fused_pass.layers import LOADED, POOLED, WRITTEN, Layer
from s2f_kernels.ops.fused_pass.traced import is_traced
from s2f_kernels.patterns import is_channels_last, is_hooked, is_layer, is_our_pool, outruns_stock

_LEAST_WORK = 2e5  # pixels times pairs of channels: on less, a CPU is done before our Python is


class ConvStack(nn.Sequential):
    """A Sequential, with the same arguments, keys and results, that fuses what it can.

    It fuses each chain of 3×3 Conv2d, BatchNorm2d, and ReLU or Hardtanh, with any
    AvgPool2d(3, 2, 1) after them. Every other layer, and one with a hook, is called as usual.
    """

    def forward(self, input: Tensor) -> Tensor:
        x, rest = input, list(self)
        while rest:
            layers, rest = _leading_chain(rest, x)
            if layers:
                planar = not any(map(is_channels_last, (x, *(layer.weight for layer in layers))))
                x = fused_layers(layers, x, result_dtype(x), planar)
            else:
                x, rest = rest[0](x), rest[1:]
        return x


def _leading_chain(modules: list[Any], x: Any) -> tuple[list[Layer], list[Any]]:
    layers: list[Layer] = []
    if len(modules) < 3 or type(modules[0]) is not nn.Conv2d:
        return layers, modules
    if not isinstance(x, Tensor) or x.ndim != 4 or x.dtype not in NARROW:
        return layers, modules
    if _is_tiny(x, *modules[:2]) or not serves(x.device) or has_global_hooks():
        return layers, modules
    while len(modules) >= 3 and is_layer(modules[:3]) and _gains(x, modules[0], bool(layers)):
        pooled = len(modules) > 3 and _is_pool(modules[3])
        layers.append(layer_of(modules[:3], POOLED if pooled else LOADED))
        modules = modules[3 + pooled :]
    if layers and layers[-1].ending == LOADED:
        layers[-1] = layers[-1]._replace(ending=WRITTEN)
    return layers, modules


def _gains(x: Tensor, conv: nn.Conv2d, continues: bool) -> bool:
    alike = result_dtype(conv.weight) == result_dtype(x)
    return alike and outruns_stock(conv.weight, x.shape[2], x.shape[3], continues)


def _is_tiny(x: Tensor, conv: nn.Conv2d, norm: Any) -> bool:
    """One graph serves all batch sizes, and processes that share a norm must decide alike."""
    if family(x.device) != "cpu" or type(norm) is nn.SyncBatchNorm or is_traced(x):
        return False
    return x.numel() * conv.out_channels < _LEAST_WORK


def _is_pool(pool: Any) -> bool:
    if type(pool) is not nn.AvgPool2d or is_hooked(pool):
        return False
    geometry = pool.kernel_size, pool.stride, pool.padding
    return is_our_pool(*geometry, pool.ceil_mode, pool.count_include_pad, pool.divisor_override)
