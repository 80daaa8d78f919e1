"""A user's module and transform. Under torchrun: a program that trains it, and then scores."""

import random
import sys
import threading

import numpy as np
import torch
from torch import nn

import s2fnet
from s2fnet.models import inference
from tests.s2fnet.pictures import After

SETTINGS = {"batch_size": 3, "epochs": 2, "lr": 1e-2, "device": "cpu", "num_workers": 0}


def network(activation=nn.ReLU):
    torch.manual_seed(1)
    layers = nn.Conv2d(3, 4, 3), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


def crop(pixels):
    """It draws from every generator, and its floats are no pixels."""
    top, left = random.randrange(8), np.random.randint(8)
    return pixels[:, top : top + 16, left : left + 16] / 64 - 2 + torch.rand(())


def synchronised():
    torch.manual_seed(1)
    return nn.SyncBatchNorm.convert_sync_batchnorm(s2fnet.S2FNet(size=16))


def main(data, folder):
    inference.runs_gpu_kernels = lambda device: True  # so that the check meets SyncBatchNorm
    for name, make, transform in (("own", network, crop), ("sync", synchronised, None)):
        options = {"train_root": data, "val_root": data, "transform": transform, **SETTINGS}
        s2fnet.train(f"{folder}/{name}_whole", model=make(), **options)
        try:
            stop = threading.Event()
            monitor = After(2, stop.set)
            s2fnet.train(f"{folder}/{name}", model=make(), stop=stop, monitor=monitor, **options)
        except s2fnet.Stopped:
            s2fnet.train(f"{folder}/{name}", model=(model := make()), resume=True, **options)
    scoring = s2fnet.Scoring(batch_size=2, num_workers=0)
    s2fnet.evaluate(model, data, output=f"{folder}/shared.csv", scoring=scoring)
    torch.distributed.init_process_group("gloo")
    if torch.distributed.get_rank() == 0:
        s2fnet.evaluate(model, data, output=f"{folder}/alone.csv", scoring=scoring)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
