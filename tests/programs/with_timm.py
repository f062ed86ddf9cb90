"""Prints on how many photographs a network's top class is that with timm's own preprocessing.

Usage: with_timm.py PHOTOS
"""

import sys
from pathlib import Path

import torch
from PIL import Image

import tfpipe
from tests.images.common import in_order
from tfpipe import transforms as T

if torch.__version__.endswith("+cpu"):  # as in with_torchvision.py
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
photos = tfpipe.from_images(sys.argv[1], global_batch_size=50)
pixels = in_order(
    photos.transform(T.Resize(int(224 / config["crop_pct"])), T.CenterCrop(224)), "image"
)
ours = (torch.from_numpy(pixels) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])

prepare = timm.data.create_transform(**config)
files = (Image.open(Path(sys.argv[1], name)).convert("RGB") for name in photos.columns["name"])
theirs = torch.stack(list(map(prepare, files)))
with torch.no_grad():
    tops = [model(images).argmax(dim=1) for images in (ours.permute(0, 3, 1, 2), theirs)]
print(int((tops[0] == tops[1]).sum()))
