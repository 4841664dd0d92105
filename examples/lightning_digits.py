"""The digits example under Lightning. Kill it at any time and start it again. It needs reprostate[lightning].

python examples/lightning_digits.py --out runs/lightning
"""

import argparse

import lightning as L
import torch
from digits import digits, network
from torchmetrics.classification import MulticlassAccuracy

import reprostate as rs
from reprostate.integrations.lightning import Exact, ModelCheckpoint


class Digits(L.LightningDataModule):
    def setup(self, stage):
        self.training, self.held_out = digits()

    def train_dataloader(self):
        return rs.DataLoader(self.training, batch_size=64, shuffle=True)

    def val_dataloader(self):
        return rs.DataLoader(torch.utils.data.TensorDataset(*self.held_out), batch_size=128)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.accuracy = network(), MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.network(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy(self.network(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.01, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", required=True)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

rs.State(seed=7)
callbacks = [Exact(), ModelCheckpoint(args.out, every_n_train_steps=10, save_last=True)]
trainer = L.Trainer(max_epochs=args.epochs, devices=args.devices, callbacks=callbacks, logger=False)
trainer.fit(Classifier(), Digits(), ckpt_path="last")
trainer.print({name: value.item() for name, value in trainer.callback_metrics.items()})
