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
    device = torch.device(f"cuda:{world.local_rank}" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, classes))
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1, momentum=0.9)

    step, path = 0, args.out / "checkpoint.pt"
    if path.exists():
        stored = torch.load(path, device)
        if stored["fingerprint"] != data.fingerprint:
            parser.error(f"{args.out} holds a run with other data or options. Use another --out.")
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
        step = stored["step"]  # the pipeline's whole state
    if world.size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    shared = nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    for batch in data.batches(args.epochs, start_step=step):
        image, label, valid = (
            torch.from_numpy(batch[k]).to(device) for k in ("image", "label", "valid")
        )
        scores = shared(image.permute(0, 3, 1, 2) / 255)
        known = (label >= 0).float()  # an ignored label is NaN
        losses = nn.functional.binary_cross_entropy_with_logits(
            scores, label.nan_to_num(), known, reduction="none"
        )
        # The mean over all ranks' real rows. PyTorch divides the gradients by the number of ranks.
        epoch, number = divmod(step, data.steps_per_epoch)
        real = data.examples_in(epoch, range(number, number + 1))
        loss = losses.mean(1)[valid].sum() * world.size / real
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if world.rank == 0 and (
            step % args.checkpoint_every == 0 or number + 1 == data.steps_per_epoch
        ):
            args.out.mkdir(parents=True, exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step, "fingerprint": data.fingerprint}, f"{path}.new")
            Path(f"{path}.new").replace(path)
            print(f"Saved step {step}: loss {loss.item():.4f}", flush=True)
    if world.size > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
