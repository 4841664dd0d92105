"""The `Trainer`, with `resume_from_checkpoint`."""

from situations import BATCH_SIZE, BATCHES, SEED
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


def arguments(situation, folder):
    return TrainingArguments(
        output_dir=str(folder),
        use_cpu=True,
        seed=SEED,
        full_determinism=True,
        max_steps=BATCHES // situation.accumulate,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=situation.accumulate,
        train_sampling_strategy="random" if situation.loader_options["shuffle"] else "sequential",
        dataloader_num_workers=situation.workers,
        dataloader_persistent_workers=situation.persistent,
        save_strategy="epoch" if situation.saves_between_epochs else "steps",
        save_steps=situation.save_after // situation.accumulate,  # updates: it never saves amid one
        report_to="none",
        disable_tqdm=True,
    )


def train(situation, folder):
    set_seed(SEED)
    model = situation.model()
    trainer = Trainer(model, arguments(situation, folder), train_dataset=situation.dataset())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return model


RECIPES = {"resume_from_checkpoint": train}
