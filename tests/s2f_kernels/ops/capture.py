"""Runs a step on a side stream, and as a CUDA graph."""

import torch


def replayed_and_eager(step, change_input):
    """Both results for the changed input, on the current stream. The step must not synchronise."""
    stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        change_input()
    graph.replay()
    expected = step()
    stream.synchronize()
    return captured, expected
