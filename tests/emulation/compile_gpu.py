"""Compiles every GPU kernel for real cards, with no card, and prints what each one needs as JSON.

    python -m tests.emulation.compile_gpu 89 90

Triton kernels are specialised by their real launchers, at the paper's shapes and at awkward ones.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget

import s2f_kernels
from s2f_kernels.ops import dispatch, tiles
from s2f_kernels.ops.norm_conv.op import norm_conv
from s2f_kernels.ops.norm_relu.op import norm_relu
from s2f_kernels.ops.norm_relu.reference import Activated
from s2f_kernels.ops.srm_conv.op import stem
from tests.emulation.fake_cupy import FakeCupy

SHARED_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def inspect(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        tools = triton.knobs.nvidia
        usage, code = (
            subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
            for command in (
                [tools.cuobjdump.path, "-res-usage"],
                [tools.nvdisasm.path, "-c", "-ndf"],
            )
        )
    figures = {
        key: int(value) for key, value in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", usage)
    }

    def widest(instruction):
        found = re.findall(rf"\b{instruction}(?:STS)?\.E(\S*)", code)
        bits = [re.search(r"\.[US]?(8|16|64|128)\b", suffix) for suffix in found]
        return max((int(match[1]) // 8 if match else 4 for match in bits), default=0)

    return {
        "registers": figures["REG"],
        "local_bytes": figures["STACK"] + figures["LOCAL"],
        "static_shared": figures["SHARED"],
        "widest_load": widest("LDG"),
        "widest_store": widest("STG"),
        "tensor_cores": bool(re.search(r"\bH(G)?MMA\b", code)),
    }


def run_operators(dtype, batch, channels, size):
    """Kernels are compiled and not run, so no value here means anything."""

    def leaf(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def backward(*outputs):
        outputs = [out for out in outputs if out is not None]
        torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])

    backward(s2f_kernels.srm(leaf(batch, 3, size, size)))
    backward(
        s2f_kernels.srm_conv(leaf(batch, 3, size, size), leaf(channels, 90, 3, 3), leaf(channels))
    )
    views = torch.zeros(batch, 2, 3, size, size, dtype=torch.uint8)[:, 0]
    affine = leaf(batch, 2, channels, dtype=torch.float32)
    for training in (True, False):
        y, sums = stem(views, leaf(channels, 90, 3, 3), [1.0] * 3, [2.0] * 3, training)
        sources = [Activated(y, affine)] * 2
        y, next_sums = norm_conv(sources, leaf(channels, 2 * channels, 3, 3), training)
        backward(sums, next_sums, norm_relu(y, affine, pool=True), norm_relu(y, affine))


def run_patches(dtype, patch):
    images = torch.zeros(2, 256, 256, 3, dtype=dtype).permute(0, 3, 1, 2)
    origins = torch.zeros(2, 192, 2, dtype=torch.int32)
    s2f_kernels.smash(images, origins, patch)
    s2f_kernels.smash(list(images), origins.long(), patch, rich_descending=True)


CASES = {
    "uint8": lambda: run_patches(torch.uint8, 32),
    "float32": lambda: (run_operators(torch.float32, 2, 32, 256), run_patches(torch.float32, 32)),
    "bfloat16": lambda: run_operators(torch.bfloat16, 2, 32, 256),
    "float16 odd": lambda: (run_operators(torch.float16, 1, 5, 37), run_patches(torch.float16, 7)),
    "float32 odd": lambda: run_operators(torch.float32, 1, 5, 37),
    "bfloat16 1x1": lambda: run_operators(torch.bfloat16, 1, 1, 1),
}


def compile_triton(architecture, cases):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
        )
    )
    records = {}

    def compile_only(kernel, programs, on, *args, **options):
        compiled = kernel.warmup(*args, grid=(programs,), **options)
        if compiled.hash not in records:
            records[compiled.hash] = {
                "kernel": f"{kernel.module.split('.')[-2]}.{kernel.__name__}",
                "case": case,
                "threads": 32 * compiled.metadata.num_warps,
                "dynamic_shared": compiled.metadata.shared,
                **inspect(compiled.asm["cubin"]),
            }

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("s2f_kernels.") and hasattr(module, "launch"):
            module.launch = compile_only
    assert tiles.launch is compile_only
    for case in cases:
        CASES[case]()
    return list(records.values())


def compile_cuda(architecture, dtypes):
    sys.modules.setdefault("cupy", FakeCupy())
    from s2f_kernels.ops.spectral_energy import cuda

    records = []
    for size, shape in cuda.SHAPES.items():
        for name, dtype in ((n, d) for n in ("energy_forward", "energy_backward") for d in dtypes):
            expression, shared = cuda.instantiation(name, size, dtype, SHARED_LIMITS[architecture])
            _, program = nvrtc.nvrtcCreateProgram(cuda.source().encode(), b"kernel.cu", 0, [], [])
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
            options = [*cuda.OPTIONS, "-ftz=true", f"-arch=sm_{architecture}"]  # as CuPy adds
            (failed,) = nvrtc.nvrtcCompileProgram(
                program, len(options), [o.encode() for o in options]
            )
            if failed.value:
                log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
                nvrtc.nvrtcGetProgramLog(program, log)
                raise RuntimeError(log.decode())
            cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
            nvrtc.nvrtcGetCUBIN(program, cubin)
            records.append(
                {
                    "kernel": f"spectral_energy.{name}",
                    "case": f"{str(dtype).removeprefix('torch.')} {size}",
                    "threads": shape.threads,
                    "dynamic_shared": shared,
                    **inspect(cubin),
                }
            )
    return records


# Every card compiles the paper's shapes. To save time, the awkward cases are shared out.
PAPER = ["uint8", "float32", "bfloat16"]
EXTRAS = {80: ["bfloat16 1x1"], 86: [], 89: ["float32 odd"], 90: ["float16 odd"]}


def main(architectures):
    dispatch._family_of = lambda device: "gpu"
    for architecture in architectures:
        dtypes = [torch.float32, torch.bfloat16] + [torch.float16] * (architecture == 90)
        records = compile_triton(architecture, PAPER + EXTRAS[architecture])
        for record in records + compile_cuda(architecture, dtypes):
            limit = SHARED_LIMITS[architecture]
            print(json.dumps({"architecture": architecture, "shared_limit": limit, **record}))


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or SHARED_LIMITS)
