"""Finite differences in float32, where the kernels run. In gradcheck's float64 they do not."""

import torch


def assert_derivative(run, inputs, step, tolerance=1e-2):
    """Along each input's gradient plus as much noise, `run` changes as that gradient says."""
    outputs, generator = run(), torch.Generator().manual_seed(2)
    weights = [torch.randn(o.shape, generator=generator).to(o) for o in outputs]
    for x, grad in zip(inputs, torch.autograd.grad(outputs, inputs, weights), strict=True):
        noise = torch.randn(x.shape, generator=generator).to(x)
        direction = grad / grad.square().mean().sqrt() + noise
        start, values = x.detach().clone(), []
        with torch.no_grad():
            for sign in (1, -1):
                x.copy_(start + sign * step * direction)
                values.append(
                    sum((o.double() * w).sum() for o, w in zip(run(), weights, strict=True))
                )
            x.copy_(start)
        slope, expected = (values[0] - values[1]) / (2 * step), (grad.double() * direction).sum()
        assert abs(slope - expected) <= tolerance * abs(expected), (x.shape, slope, expected)
