#!/usr/bin/env python
"""Trains a PyTorch model on converted X-rays, without TensorFlow. The same command resumes.

torchrun --nproc-per-node 2 scripts/train_torch.py --data DATA --out RUN
"""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn

import tfpipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that `tfpipe convert` wrote")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--global-batch-size", type=int, default=32)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--augment", nargs="+", default="flip", help="as in `tfpipe train`")
    args = parser.parse_args()

    data = tfpipe.chexnet.load(args.data, global_batch_size=args.global_batch_size)
    data = data.transform(*tfpipe.chexnet.augmentations(args.augment))
    world, classes = data.world, len(tfpipe.chexnet.manifest(args.data)["classes"])
    device = torch.device("cpu")
    if torch.cuda.is_available():  # a scheduler may show each rank only its own GPU
        device = torch.device("cuda", world.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    loader = tfpipe.torch.Loader(data, args.epochs, device)
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, classes))
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1, momentum=0.9)

    path = args.out / "checkpoint.pt"
    if path.exists():
        stored = torch.load(path, device)
        loader.load_state_dict(stored)
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
    if world.size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    shared = nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    for batch in loader:
        scores = shared(batch["image"].permute(0, 3, 1, 2) / 255)
        known = (batch["label"] >= 0).float()  # an ignored label is NaN
        losses = nn.functional.binary_cross_entropy_with_logits(
            scores, batch["label"].nan_to_num(), known, reduction="none"
        )
        loss = loader.mean(losses, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        is_due = loader.step % args.checkpoint_every == 0 or loader.step % data.steps_per_epoch == 0
        if world.rank == 0 and is_due:
            args.out.mkdir(parents=True, exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | loader.state_dict(), f"{path}.new")
            Path(f"{path}.new").replace(path)
            print(f"Saved step {loader.step}: loss {loss.item():.4f}", flush=True)
    if world.size > 1:
        del shared  # it keeps the group's threads alive, which can abort Python's exit
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
