"""Lightning starts its own ranks, after the pipelines are built. Each writes down what it saw.

Usage: lightning_fit.py FOLDER RANKS [CHECKPOINT]
"""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch

import tfpipe

folder, ranks, *checkpoint = sys.argv[1:]
x = np.random.default_rng(0).normal(size=(17, 3)).astype(np.float32)
data = tfpipe.from_source({"x": x, "y": x.sum(1)}, global_batch_size=4)
train, val = tfpipe.torch.Loader(data), tfpipe.torch.Loader(data.select(range(11)), epochs=1)
seen = {"train": [], "val": []}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        seen["train"].append(batch["index"].tolist())
        return train.mean((self.layer(batch["x"])[:, 0] - batch["y"]) ** 2, batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            seen["val"] += batch["index"][batch["valid"]].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


saving = {"dirpath": folder, "save_top_k": -1}
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(ranks),
    max_epochs=3,
    logger=False,
    enable_model_summary=False,
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(
            filename="{step}", every_n_train_steps=1, **saving
        ),
        lightning.pytorch.callbacks.ModelCheckpoint(filename="{epoch}", **saving),
    ],
)
model = Model()
trainer.fit(model, train, val, ckpt_path=next(iter(checkpoint), None))
seen["weights"] = model.layer.weight.tolist()
Path(folder, f"{trainer.global_rank}.json").write_text(json.dumps(seen))
