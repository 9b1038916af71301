"""Trains with Hugging Face's Accelerate, and then with its Trainer, on Outrigger.

torchrun --standalone --nproc-per-node 2 examples/train_hugging_face.py
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import outrigger.torch  # noqa: F401  (registers the backend)

ROWS: Any = [{"inputs": x, "labels": 3 * x} for x in torch.linspace(-1, 1, 64)[:, None]]


class Line(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.mse_loss(self.layer(inputs), labels)}


def with_accelerate(line: Line) -> None:
    accelerator = Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(
        line, torch.optim.SGD(line.parameters(), lr=0.3), DataLoader(ROWS, 8, shuffle=True)
    )
    for _ in range(10):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()


def with_trainer(line: Line) -> None:
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, use_cpu=True, optim="sgd", learning_rate=0.3, num_train_epochs=30
        )
        Trainer(line, arguments, train_dataset=ROWS).train()


if __name__ == "__main__":
    # Both take the group that exists. Leave `ddp_backend` unset, since it refuses this name.
    dist.init_process_group("outrigger")
    for train in (with_accelerate, with_trainer):
        train(line := Line())
        print(f"{dist.get_backend()}: slope {line.layer.weight.item():.2f}\n", end="")
    dist.destroy_process_group()
