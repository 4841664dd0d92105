"""Exact resumes under Lightning, from its own checkpoints.

```python
import lightning as L
import torch
import reprostate as rs
from reprostate.integrations.lightning import Exact, ModelCheckpoint

class Task(torch.nn.Linear, L.LightningModule):
    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

rs.State(seed=7)
callbacks = [Exact(), ModelCheckpoint("out", every_n_train_steps=2, save_last=True)]
trainer = L.Trainer(max_epochs=1, callbacks=callbacks, logger=False)
trainer.fit(Task(4, 1), rs.DataLoader(torch.randn(16, 4), 4, shuffle=True), ckpt_path="last")
```
"""

from .callbacks import Exact, ModelCheckpoint

__all__ = ["Exact", "ModelCheckpoint"]
