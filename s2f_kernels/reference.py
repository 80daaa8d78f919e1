"""The definition of each operator, in literal PyTorch. All of them run in float64 too."""

from s2f_kernels.ops.norm_relu.reference import average_pool
from s2f_kernels.ops.smash.origins import sample_origins
from s2f_kernels.ops.smash.reference import smash, texture_diversity
from s2f_kernels.ops.spectral_energy.reference import spectral_energy
from s2f_kernels.ops.srm.reference import WEIGHT as SRM_WEIGHT
from s2f_kernels.ops.srm.reference import srm
from s2f_kernels.ops.srm_conv.reference import normalise, srm_conv

__all__ = [
    "SRM_WEIGHT",
    "average_pool",
    "normalise",
    "sample_origins",
    "smash",
    "spectral_energy",
    "srm",
    "srm_conv",
    "texture_diversity",
]
