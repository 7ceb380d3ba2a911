"""A tiny training under each trainer library, with Poseidon's callback. `watch` gets the count of steps after each."""

import os

import lightning
import torch
import transformers

import poseidon.lightning
import poseidon.transformers


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": (self.layer(x) - 1).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


SAMPLES = [{"x": torch.arange(4.0)}] * 12


def under_trainer(folder, steps, watch):
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            watch(state.global_step)

    options = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=steps,
        learning_rate=0.01,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    model = Model()
    callbacks = [Watch(), poseidon.transformers.Checkpoint()]
    transformers.Trainer(model, options, train_dataset=SAMPLES, callbacks=callbacks).train()
    return model.state_dict()


def under_lightning(folder, steps, watch):
    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, *others):
            watch(trainer.global_step)

    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=steps,
        barebones=True,
        callbacks=[Watch(), poseidon.lightning.Checkpoint(folder)],
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(SAMPLES))
    return model.state_dict()
