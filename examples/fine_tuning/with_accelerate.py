"""Fine-tunes a language model with Accelerate.

psd_torchrun --nproc-per-node 2 examples/fine_tuning/with_accelerate.py
"""

import itertools

import torch
from accelerate import Accelerator
from common import RATE, load_model, load_samples, make_parser

args = make_parser(__doc__).parse_args()

# Without `cpu`, Accelerate's workers on CPUs would each train alone.
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = load_model(args)
optimizer = torch.optim.AdamW(model.parameters(), RATE)
loader = torch.utils.data.DataLoader(load_samples(args), args.batch)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

epochs = itertools.chain.from_iterable(itertools.repeat(loader))
for step, batch in enumerate(itertools.islice(epochs, args.steps), 1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(args.out)
