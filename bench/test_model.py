"""The whole model against the authors' form, best stock and, on the CPU, OpenVINO."""

from functools import partial

import pytest
import torch

from bench import openvino_peer
from bench.measure import DEVICE, STEM_MULTIPLIES, floor_seconds, step
from s2f_kernels.nn import FrequencyAttention, SRMConv2d
from s2f_kernels.ops.spectral_energy import stock as stock_energy
from s2f_kernels.ops.srm_conv import stock as stock_srm_conv
from s2f_kernels.precision import without_tf32
from s2fnet import S2FNet

ON_GPU = DEVICE == "cuda"
# What the built-in detector does with 32 images: 64 draws of each, without TF32.
BUILT_IN = {"size": 32, "autocast": False, "exact": True}
HEADLINE, BRIEF = pytest.mark.headline, pytest.mark.brief


def with_our_algebra(model):
    """The folded stem and the half spectrum, in stock PyTorch."""
    for m in model.modules():
        if isinstance(m, SRMConv2d):
            m.forward = lambda x, m=m: stock_srm_conv.srm_conv(x, m.weight, m.bias)
        elif isinstance(m, FrequencyAttention):
            m.energy = lambda x, m=m: stock_energy.weighted_magnitude(x, m.mask.sigmoid())
    return model


def floor(batch, size, training, autocast):
    """Bytes: each layer's output, written once and read once, and twice that again in training."""
    pixels, passes = batch * size * size, 3 if training else 1
    later_stages = 2 * (1 / 4 + 1 / 16 + 1 / 64)
    moved = passes * 2 * pixels * 32 * (6 + later_stages) * (2 if autocast else 4)
    stem = (2 if training else 1) * 2 * 2 * STEM_MULTIPLIES * 32
    convs = passes * 2 * 32 * 32 * (5 + later_stages) * (9 if ON_GPU else 36 / 16)
    spectra = 0 if ON_GPU else passes * 64 * 2.5 * (size * size).bit_length()
    dtype = torch.bfloat16 if autocast else torch.float32
    return floor_seconds(moved, pixels * (stem + convs + spectra), dtype)


def cases():
    other_precision = "float32" if ON_GPU else "bfloat16 autocast"
    for training in (False, True):
        batch, few = (32, 32) if ON_GPU else (8, 2)
        yield pytest.param(training, batch, "", {}, marks=HEADLINE)
        yield pytest.param(
            training, 1, "", {}, marks=[BRIEF] + [HEADLINE] * (not training and not ON_GPU)
        )
        if ON_GPU and training:
            yield pytest.param(training, 4, "", {}, marks=HEADLINE)
        if not (ON_GPU or training):
            yield pytest.param(False, 8, ", bfloat16 autocast", {"autocast": True}, marks=HEADLINE)
        if ON_GPU and not training:
            yield pytest.param(False, 2048, ", 32², exact float32", BUILT_IN, marks=HEADLINE)
        yield training, 16 * batch, ", 32²", {"size": 32}
        yield training, batch, ", 128²", {"size": 128}
        yield training, few // 2, ", 512²", {"size": 512}
        yield training, 3, ", 96²", {"size": 96}
        yield training, few, ", 16 groups", {"groups": 16}
        yield training, few, ", 32 groups", {"groups": 32}
        yield training, few, ", release", {"variant": "release"}
        yield training, few, f", {other_precision}", {"autocast": not ON_GPU}


@pytest.fixture
def exact():
    with without_tf32():
        yield


@pytest.mark.parametrize(("training", "batch", "label", "options"), list(cases()))
def test_model(compare, training, batch, label, options, request):
    options = dict(options)
    if options.pop("exact", False):
        request.getfixturevalue("exact")
    autocast, size = options.pop("autocast", ON_GPU), options.get("size", 256)
    views = torch.randint(256, (batch, 2, 3, size, size), dtype=torch.uint8, device=DEVICE)
    timed = partial(step, views=views, training=training, autocast=autocast)

    def literal(layout=torch.contiguous_format):
        return S2FNet(fused=False, **options).to(memory_format=layout)

    authors = {"literal": timed(literal()), "channels-last": timed(literal(torch.channels_last))}
    improved, also = {"folded": timed(with_our_algebra(literal(torch.channels_last)))}, {}
    if request.node.get_closest_marker("headline"):
        if request.config.getoption("--compile") and batch != 4:
            torch.compiler.reset()
            compiled = partial(torch.compile, dynamic=False)
            authors["compiled, channels-last"] = timed(compiled(literal(torch.channels_last)))
            if not ON_GPU:  # on a GPU the compiler turns convs channels-last itself
                authors["compiled"] = timed(compiled(literal()))
        # With OpenVINO in the process, a call as short as one image's takes far longer.
        if openvino_peer.IS_INSTALLED and batch > 1 and not (training or ON_GPU):
            for peer, with_fft in (("OpenVINO", True), ("OpenVINO without the FFT", False)):
                if call := openvino_peer.inference(openvino_peer.folded(with_fft), views, autocast):
                    also[peer] = call
    name = f"{'training step' if training else 'inference'}, batch {batch}{label}"
    limit = floor(batch, size, training, autocast)
    compare(name, timed(S2FNet(**options)), authors, improved, also=also, floor=limit)
