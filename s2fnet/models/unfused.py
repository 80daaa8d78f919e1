"""The layers that `fused=False` puts in place of those with kernels."""

from torch import Tensor

from s2f_kernels import reference
from s2f_kernels.nn import FrequencyAttention, SRMConv2d


class ReferenceSRMConv2d(SRMConv2d):
    def forward(self, x: Tensor) -> Tensor:
        return reference.srm_conv(x, self.weight, self.bias)


class ReferenceAttention(FrequencyAttention):
    def energy(self, x: Tensor) -> Tensor:
        return reference.spectral_energy(x, self.mask, per_channel=True)


WITH_KERNELS: dict[type, type] = {
    ReferenceSRMConv2d: SRMConv2d,
    ReferenceAttention: FrequencyAttention,
}
