"""A trained model outside its training code. docs/python.md runs AOTInductor too."""

import subprocess
import sys

import pytest
import torch

from s2fnet import PatchCraft, S2FNet
from tests.agreement import random_views
from tests.backends import REAL
from tests.s2fnet.pictures import lively_model

ANY_BATCH = {"views": {0: torch.export.Dim("batch")}}

LOADER = """
import sys, torch
{imports}
views, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(views), expected)
print(*sorted({{"s2f_kernels", "s2fnet"}} & set(sys.modules)))
"""


def namespaces_of(program):
    return {getattr(node.target, "namespace", None) for node in program.graph.nodes} - {None}


@pytest.mark.parametrize("device", REAL)
@pytest.mark.parametrize(
    ("make", "size", "fused", "floating", "strict"),
    [
        (S2FNet, 64, True, False, False),
        (S2FNet, 64, True, True, True),
        (S2FNet, 24, True, False, False),
        (PatchCraft, 24, True, True, False),
        (S2FNet, 24, False, True, False),
        (PatchCraft, 24, False, False, True),
    ],
)
def test_one_program_serves_every_batch_size(device, make, size, fused, floating, strict):
    def views(batch):
        pixels = random_views(batch, size).to(device)
        return pixels / 255 if floating else pixels

    model = make(size=size, fused=fused).to(device)
    torch.optim.swa_utils.update_bn([views(4)], model)
    program = torch.export.export(
        model.eval(), (views(2),), dynamic_shapes=ANY_BATCH, strict=strict
    )
    assert ("s2f_kernels" in namespaces_of(program)) == fused
    for batch in (views(1), views(5)):
        torch.testing.assert_close(program.module()(batch), model(batch))


@pytest.mark.parametrize(("fused", "needed"), [(True, "s2f_kernels"), (False, "")])
def test_a_fresh_process_needs_the_operators_or_nothing(tmp_path, fused, needed):
    model, views = lively_model(64, fused=fused), random_views(3, 64)
    program = torch.export.export(model, (views[:2],), dynamic_shapes=ANY_BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((views, model(views).detach()), tmp_path / "case.pt")
    code = f"import os; os.chdir({str(tmp_path)!r})" + LOADER.format(
        imports=needed and f"import {needed}"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == needed
