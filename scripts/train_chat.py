#!/usr/bin/env python
"""Fine-tunes a Hugging Face model on packed chats, without TensorFlow. The same command resumes.

torchrun --nproc-per-node 2 scripts/train_chat.py --chats chats.jsonl --out RUN
"""

import argparse
from pathlib import Path

import torch
from torch import distributed
from transformers import AutoModelForCausalLM

import tfpipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", required=True, help="a file with the column `messages`")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--pack", type=int, default=1024, metavar="TOKENS")
    parser.add_argument("--global-batch-size", type=int, default=8, metavar="ROWS")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()

    batching = {"pack": args.pack, "global_batch_size": args.global_batch_size}
    data = tfpipe.from_text(args.chats, args.model, messages="messages", **batching)
    world = data.world
    device = torch.device("cpu")
    if torch.cuda.is_available():  # a scheduler may show each rank only its own GPU
        device = torch.device("cuda", world.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    loader = tfpipe.torch.Loader(data, args.epochs, device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    path = args.out / "checkpoint.pt"
    if path.exists():
        stored = torch.load(path, "cpu", mmap=True)
        loader.load_state_dict(stored["loader"])
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
    if world.size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    shared = torch.nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    for batch in loader:
        loss = loader.rescale(shared(**tfpipe.text.for_transformers(batch, model)).loss, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        shown = loss.detach() / world.size
        if world.size > 1:
            distributed.all_reduce(shown)
        labels = int(loader.count(batch))
        if world.rank == 0:
            if loader.step % args.checkpoint_every == 0 or loader.step == len(loader):
                args.out.mkdir(parents=True, exist_ok=True)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"loader": loader.state_dict()}, f"{path}.new")
                Path(f"{path}.new").replace(path)
            print(f"Step {loader.step}: {labels} labels, loss {shown.item():.5f}", flush=True)
    if world.size > 1:
        del shared  # it keeps the group's threads alive, which can abort Python's exit
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
