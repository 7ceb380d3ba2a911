"""Fine-tunes a language model with Lightning.

psd_torchrun --nproc-per-node 2 examples/fine_tuning/with_lightning.py
"""

import os
from typing import Any

import lightning
import torch
from common import RATE, load_model, load_samples, make_parser

args = make_parser(__doc__).parse_args()


class Tuning(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = load_model(args)

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), RATE)


# Lightning takes the job's size from the script, and not from the launcher.
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=args.steps,
    default_root_dir=args.out,
    logger=False,
)
tuning = Tuning()
trainer.fit(tuning, torch.utils.data.DataLoader(load_samples(args), args.batch))
if trainer.is_global_zero:
    tuning.model.save_pretrained(args.out)
