"""Bad arguments name themselves, what came and what is needed."""

import pytest
import torch

from s2f_kernels import nn, sample_origins, smash, spectral_energy, srm, srm_conv

X = torch.zeros(2, 3, 40, 40)
ORIGINS = torch.zeros(2, 192, 2, dtype=torch.int32)
WEIGHT = torch.zeros(4, 90, 3, 3)

BAD_CALLS = {
    r"x must have shape \[B, C, H, W\], got \[3, 40, 40\]": lambda: srm(X[0]),
    r"x must have shape .* got \[2, 3, 0, 40\]": lambda: srm(X[:, :, :0]),
    "x must have dtype torch.float32 or .* got torch.uint8": lambda: srm(X.byte()),
    "x must be a tensor, got ndarray": lambda: srm(X.numpy()),
    r"weight must have shape \[O, 90, 3, 3\], got \[4, 3, 3, 3\]": lambda: srm_conv(
        X, WEIGHT[:, :3]
    ),
    "weight must have dtype torch.float32, got torch.float16": lambda: srm_conv(X, WEIGHT.half()),
    "weight must be on the input's device, cpu, got meta": lambda: srm_conv(X, WEIGHT.to("meta")),
    r"bias must have shape \[4\], got \[5\]": lambda: srm_conv(X, WEIGHT, torch.zeros(5)),
    r"mask must have shape \[G, 40, 40\], got \[1, 40, 8\]": lambda: spectral_energy(
        X, X[0, :1, :, :8]
    ),
    "mask has 2 groups, which must divide x's 3 channels": lambda: spectral_energy(X, X[0, :2]),
    "images is 31×40 .* smaller than a 32×32 patch": lambda: smash(X[:, :, :31], ORIGINS),
    r"images\[1\] is 40×9": lambda: smash([X[0], X[1, :, :, :9]], ORIGINS),
    r"images\[1\] must have shape \[3, H, W\]": lambda: smash([X[0], X[1, :1]], ORIGINS),
    r"images\[1\] must have dtype torch.float32": lambda: smash([X[0], X[1].byte()], ORIGINS),
    "images is an empty list": lambda: smash([], ORIGINS),
    r"origins must have shape \[2, count, 2\], got \[192, 2\]": lambda: smash(X, ORIGINS[0]),
    "origins must have dtype torch.int32 or torch.int64": lambda: smash(X, ORIGINS.float()),
    "origins must be on the CPU or on cpu, got meta": lambda: smash(X, ORIGINS.to("meta")),
    "at least 2·grid² = 128 patches per image, got 100": lambda: smash(X, ORIGINS[:, :100]),
    "patch must be at least 1, got 0": lambda: smash(X, ORIGINS, patch=0),
    "patch 900 is too large": lambda: smash(
        X[..., :1, :1].byte().expand(2, 3, 900, 900), ORIGINS, 900
    ),
    "the image is 10×99": lambda: sample_origins(10, 99),
    "seed must be between 0 and 2.*got -1": lambda: sample_origins(99, 99, seed=-1),
    "count must be at least 2·grid² = 128, got 64": lambda: nn.Smash(count=64),
    "image must be a tensor or a PIL image, got str": lambda: nn.Smash()("a.png"),
    "groups must divide the 32 channels, got 5": lambda: nn.FrequencyAttention(32, 5),
    "band must be one of high, low, got 'mid'": lambda: nn.FrequencyAttention(32, band="mid"),
    r"x must have shape \[B, 3, 8, 8\]": lambda: nn.FrequencyAttention(3, 1, 8)(X),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
