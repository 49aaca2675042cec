"""Trains a line with Lightning, and logs to TensorBoard."""

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        self.log("reward", self.global_step / 4)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


trainer = lightning.Trainer(accelerator="cpu", max_steps=4, log_every_n_steps=1)
trainer.fit(Line(0.01), torch.utils.data.DataLoader(torch.randn(64, 8), 4))
