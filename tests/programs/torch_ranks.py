"""What PyTorch's ranks do together, under torchrun. It fails on the first difference."""

import sys

import numpy as np
import torch
import transformers
from torch import distributed

import tfpipe

alone = tfpipe.World()
rows = [list(range(1, 2 + n * 5 % 13)) for n in range(9)]
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config).eval()
linear = torch.nn.Linear(1, 2)
points = {"x": np.float32(np.arange(9))[:, None]}


def check_predictions():
    for function in (linear, lambda x: linear(x)):
        found = tfpipe.predict(function, tfpipe.from_source(points, global_batch_size=4))
        np.testing.assert_allclose(found, linear(torch.tensor(points["x"])).detach(), rtol=1e-5)


def gradients(module, **options):
    data = tfpipe.from_sequences(rows, next_token=True, global_batch_size=4, **options)
    loader = tfpipe.torch.Loader(data.without([3]))
    for batch in loader:
        model.zero_grad()
        loss = module(**tfpipe.text.for_transformers(batch, module)).loss
        loader.rescale(loss, batch).backward()
        yield loader.count(batch), model.transformer.wpe.weight.grad.clone()


check_predictions()  # through sockets
layouts = [{"shuffle": False}, {"pack": 16}]
expected = [list(gradients(model, world=alone, **layout)) for layout in layouts]
distributed.init_process_group("gloo")
check_predictions()
shared = torch.nn.parallel.DistributedDataParallel(model)
torch.testing.assert_close([list(gradients(shared, **layout)) for layout in layouts], expected)
try:
    next(gradients(shared, seed=distributed.get_rank()))
except tfpipe.UsageError as error:
    print(error)
del shared  # it keeps the group's threads alive, which can abort Python's exit
distributed.destroy_process_group()
assert "tensorflow" not in sys.modules
