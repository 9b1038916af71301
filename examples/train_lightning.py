"""Trains with Lightning on Outrigger. Lightning starts the other ranks itself.

python examples/train_lightning.py
"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

import outrigger.torch  # noqa: F401  (registers the backend)


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.3)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend="outrigger"),
        max_epochs=10,
        barebones=True,
    )
    inputs, model = torch.linspace(-1, 1, 64)[:, None], Line()
    trainer.fit(model, DataLoader(TensorDataset(inputs, 3 * inputs), batch_size=8, shuffle=True))
    print(f"{torch.distributed.get_backend()}: slope {model.layer.weight.item():.2f}\n", end="")
