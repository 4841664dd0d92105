"""A small GPT-2 learns Python's own help texts, byte by byte. Kill it at any time and start it again.

python examples/transformers_text.py --out runs/text
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import reprostate as rs
from reprostate.integrations.transformers import Trainer

CONTEXT = 64


class Windows(torch.utils.data.Dataset):
    """Each sample starts at a random place within its own stretch of the text."""

    def __init__(self, text):
        self.text = text

    def __len__(self):
        return len(self.text) // CONTEXT - 1

    def __getitem__(self, index):
        start = index * CONTEXT + torch.randint(CONTEXT, ())
        window = self.text[start : start + CONTEXT]
        return {"input_ids": window, "labels": window}


def main(out, steps):
    state = rs.State(seed=7)
    text = torch.tensor(list(" ".join("".join(topics.values()).split()).encode()))
    size = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=0.25,
        eval_strategy="steps",
        eval_steps=0.5,
        save_steps=0.3,
        save_total_limit=2,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    held_out = 32 * CONTEXT
    trainer = Trainer(
        model, arguments, train_dataset=Windows(text[held_out:]), eval_dataset=Windows(text[:held_out])
    )
    trainer.train(resume_from_checkpoint=True)
    print("digest", state.digest()["model"], "loss", trainer.evaluate()["eval_loss"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=400)
    main(**vars(parser.parse_args()))
