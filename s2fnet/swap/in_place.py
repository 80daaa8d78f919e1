from s2f_kernels.fusion.fuse import new_fused
from s2fnet.models.pixels import with_pixels


def _new_fused(own: type, _layout_name: str = "") -> object:
    return new_fused(own, with_pixels)
