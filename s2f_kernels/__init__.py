"""Fused operators of S²F-Net, with autograd, for the CPU and for NVIDIA GPUs."""

__lazy_modules__ = ["s2f_kernels.fusion.fuse", "s2f_kernels.fusion.report"]

from s2f_kernels import fused, nn, reference
from s2f_kernels.fusion.fuse import fuse
from s2f_kernels.fusion.report import fusion_report
from s2f_kernels.ops.smash.op import smash, texture_diversity
from s2f_kernels.ops.smash.origins import sample_origins
from s2f_kernels.ops.spare import release_memory
from s2f_kernels.ops.spectral_energy.op import spectral_energy
from s2f_kernels.ops.srm.op import srm
from s2f_kernels.ops.srm_conv.op import srm_conv

__all__ = [
    "fuse",
    "fused",
    "fusion_report",
    "nn",
    "reference",
    "release_memory",
    "sample_origins",
    "smash",
    "spectral_energy",
    "srm",
    "srm_conv",
    "texture_diversity",
]
