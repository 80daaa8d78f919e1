"""OpenVINO as a peer on the CPU. It is optional: pip install --no-deps openvino"""

import importlib.util
from functools import partial

import torch

from bench.measure import median_seconds
from s2f_kernels.ops.spectral_energy.stock import fold_weights
from s2fnet import S2FNet

IS_INSTALLED = importlib.util.find_spec("openvino") is not None


def folded(with_fft):
    """Each stem is one 7×7 conv. That is wrong on the outermost pixels, which only helps it."""
    model = S2FNet(fused=False, lfa="both" if with_fft else "none")
    for stem in (model.rich_stem, model.poor_stem):
        stem[0] = torch.nn.Conv2d(3, 32, 7, padding=3)
    for attention in filter(None, (model.high, model.low)):
        weights = torch.mul(*fold_weights(attention.mask.detach().sigmoid()))
        weights = weights.repeat_interleave(32 // len(weights), 0)
        attention.energy = partial(_energy, weights=weights)
    return model.eval()


def _energy(x, weights):
    spectrum = torch.view_as_real(torch.fft.rfft2(x, norm="ortho"))
    return (spectrum.square().sum(4).sqrt() * weights).sum((2, 3))


def inference(model, views, bfloat16):
    """A call of the converted model, at the faster of one whole batch and an image per core."""
    import openvino

    core, threads = openvino.Core(), torch.get_num_threads()
    if bfloat16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return None
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that times the other forms too
    }

    def in_parts(size, streams):
        with torch.no_grad():
            example = views[:size]
            program = torch.export.export(model, (example,))
            converted = openvino.convert_model(program, input=[*example.shape])
            expected = model(example)
        compiled = core.compile_model(converted, "CPU", settings | {"NUM_STREAMS": streams})
        found = torch.from_numpy(compiled(example.numpy())[0])
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-2 if bfloat16 else 1e-4)
        queue, parts = openvino.AsyncInferQueue(compiled, streams), views.split(size)

        def run():
            for part in parts:
                queue.start_async(part.numpy(), share_inputs=True)
            queue.wait_all()

        return run

    return min(in_parts(len(views), 1), in_parts(1, threads), key=median_seconds)
