"""One start of one of the trainings that gpu.py kills and resumes. It writes its last raw bits to a file."""

import argparse
import os
import signal
import warnings
from itertools import islice
from pathlib import Path

import torch
from torch import nn

import reprostate as rs

STEPS, EVERY, KILLED_AT = 24, 5, 13
CLASSES = 16


class Convolutional(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(0.1)),
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images):
        return self.head(self.layers(images).mean((2, 3)))


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(2))
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):
    """The dropout is between two LSTMs, since that inside one has a state in cuDNN that cannot be saved."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES)
        self.first, self.second = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.dropout = nn.Dropout(0.1)

    def forward(self, tokens):
        hidden, _ = self.first(self.embedding(tokens))
        hidden, _ = self.second(self.dropout(hidden))
        return self.head(hidden[:, -1])


MODELS = {"convolutional net": Convolutional, "transformer": Transformer, "LSTM": Recurrent}


def add_noise(batch):
    inputs, labels = batch
    return inputs + 0.1 * torch.randn_like(inputs) if inputs.is_floating_point() else inputs, labels


def loader(kind, size, device):
    """An epoch has nine batches, so the resume falls inside one."""
    count = 9 * size
    is_visual = kind is Convolutional
    inputs = torch.randn(count, 3, size, size) if is_visual else torch.randint(CLASSES, (count, size))
    data = torch.utils.data.TensorDataset(inputs, torch.randint(CLASSES, (count,)))
    return rs.DataLoader(data, size, shuffle=True, num_workers=1, device=device, batch_transform=add_noise)


def train(kind, role, folder, device):
    state, on_gpu = rs.State(7), device == "cuda"
    model = state.register("model", kind(128 if on_gpu else 8).to(device))
    optimizer = state.register("optimizer", torch.optim.AdamW(model.parameters(), fused=True))
    scaler = state.register("scaler", torch.GradScaler(device, init_scale=256, growth_interval=4))
    batches = state.register("batches", loader(kind, 32 if on_gpu else 8, device))
    compiled = torch.compile(model, dynamic=False, backend="inductor" if on_gpu else "eager")

    def learn(inputs, labels):
        with torch.autocast(device, enabled=on_gpu or kind is not Recurrent):  # not every CPU can do that
            loss = nn.functional.cross_entropy(compiled(inputs), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    if role == "straight":
        for batch in islice(batches.forever(), STEPS):
            with state.step():
                learn(*batch)
    else:
        with rs.Run(folder, every_steps=EVERY) as run:
            if role != "killed" and not 0 < state.steps_done < KILLED_AT:
                raise SystemExit(f"The run began at step {state.steps_done}, so it did not resume.")
            if role == "control":
                optimizer.state.clear()
            for batch in run.iterate(batches, steps=STEPS):
                run.log(loss=learn(*batch))
                if role == "killed" and state.steps_done == KILLED_AT:
                    os.kill(os.getpid(), signal.SIGKILL)
    moments = (it for parameter in model.parameters() for _, it in sorted(optimizer.state[parameter].items()))
    return [*model.state_dict().values(), *moments, torch.tensor(scaler.get_scale())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("role", choices=["straight", "killed", "resumed", "control"])
    parser.add_argument("folder", type=Path, help="the run directory")
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore" if args.role == "control" else "error", rs.InexactResumeWarning)
    tensors = train(MODELS[args.model], args.role, args.folder, args.device)
    if not all(it.isfinite().all() for it in tensors):
        raise SystemExit("The training diverged, so equal bits would prove nothing.")
    args.result.write_bytes(b"".join(it.cpu().numpy().tobytes() for it in tensors))


if __name__ == "__main__":
    main()
