"""S²F-Net on fused kernels. Names load on first use, so the command line starts without torch."""

__lazy_modules__ = [
    "s2fnet",
    "s2fnet.data.images.decoding",
    "s2fnet.checkpoints",
    "s2fnet.models.config",
    "s2fnet.models.fuse",
    "s2fnet.models.networks",
    "s2fnet.runtime.monitor",
    "s2fnet.scoring.calibrating",
    "s2fnet.scoring.evaluation",
    "s2fnet.scoring.explaining",
    "s2fnet.scoring.scorer",
    "s2fnet.scoring.prediction",
    "s2fnet.training.train",
    "s2fnet.training.run",
]

from s2fnet import memory as memory
from s2fnet import plots as plots
from s2fnet.checkpoints import load, save
from s2fnet.data.images.decoding import read_image
from s2fnet.models.config import ModelConfig
from s2fnet.models.fuse import fuse, fusion_report
from s2fnet.models.networks import PatchCraft, S2FNet
from s2fnet.runtime.monitor import Monitor
from s2fnet.scoring.calibrating import calibrate
from s2fnet.scoring.evaluation import evaluate
from s2fnet.scoring.explaining import explain
from s2fnet.scoring.prediction import predict_files
from s2fnet.scoring.scorer import Scoring
from s2fnet.training.run import Stopped
from s2fnet.training.train import train

__all__ = [
    "ModelConfig",
    "Monitor",
    "PatchCraft",
    "S2FNet",
    "Scoring",
    "Stopped",
    "calibrate",
    "evaluate",
    "explain",
    "fuse",
    "fusion_report",
    "load",
    "predict_files",
    "read_image",
    "save",
    "train",
]
