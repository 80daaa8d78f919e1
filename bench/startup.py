"""What a fresh process pays after `import torch`: python -m bench.startup."""

import time
from contextlib import contextmanager

import torch


@contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    print(f"{name:36}{(time.perf_counter() - start) * 1e3:8.1f} ms")


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with timed("import s2f_kernels"):
        import s2f_kernels  # noqa: F401
    from s2f_kernels.cases import CASES

    for case in CASES:
        inputs = case.inputs(torch.float32, device)
        with timed(f"first {case.name}"):
            case.run(*inputs)[0].cpu()
    with timed("import and build the model"):
        from s2fnet import S2FNet

        model = S2FNet().to(device)
    image = torch.randint(256, (3, 480, 640), dtype=torch.uint8)
    for name in ("first predict", "second predict"):
        with timed(name):
            model.predict(image).cpu()


if __name__ == "__main__":
    main()
