"""Write a checkpoint whole or not at all, and with every tensor that its snapshot refers to."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from ...frameworks import KEY, replacing_file, tensors_in
from ...snapshot import is_url, normalise


class WholeCheckpointIO(CheckpointIO):
    def __init__(self, inner: CheckpointIO) -> None:
        super().__init__()
        self.inner = inner
        self.needed: list[torch.Tensor] = []  # by the snapshot of the checkpoint that comes next

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # The module's own `on_save_checkpoint` runs after the dump, and may have dropped or cast some.
        needed, self.needed = self.needed, []
        present = set(map(id, tensors_in(checkpoint)))
        if dropped := [tensor for tensor in needed if id(tensor) not in present]:
            checkpoint[f"{KEY}_tensors"] = dropped
        if type(self.inner) is not TorchCheckpointIO or storage_options or is_url(normalise(path)):
            self.inner.save_checkpoint(checkpoint, path, storage_options=storage_options)
        else:
            # Lightning writes in the system's temporary folder, and a move from another disk is a copy.
            with replacing_file(Path(normalise(path))) as draft, draft.open("wb") as file:
                torch.save(checkpoint, file)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self.inner.remove_checkpoint(path)

    def teardown(self) -> None:
        self.inner.teardown()
