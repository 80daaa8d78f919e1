from s2f_kernels.fusion.fuse import _new_fused as _new_fused
