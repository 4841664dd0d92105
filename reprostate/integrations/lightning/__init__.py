"""Exact resumes under Lightning, from its own checkpoints.

```py
rs.State(seed=7)
trainer = L.Trainer(callbacks=[Exact(), ModelCheckpoint(every_n_train_steps=500, save_last=True)])
trainer.fit(module, rs.DataLoader(data, 64, shuffle=True), ckpt_path="last")
```
"""

from .callbacks import Exact, ModelCheckpoint

__all__ = ["Exact", "ModelCheckpoint"]
