"""Fine-tunes a language model with Hugging Face's Trainer. Run it again to go on from its last checkpoint.

psd_torchrun --nproc-per-node 2 examples/fine_tuning/with_trainer.py [--lora]
"""

import torch
import transformers
from common import RATE, load_model, load_samples, make_parser

parser = make_parser(__doc__)
parser.add_argument("--lora", action="store_true", help="train only low-rank adapters, with peft")
args = parser.parse_args()

model, samples = load_model(args), load_samples(args)
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

options = transformers.TrainingArguments(
    str(args.out),
    per_device_train_batch_size=args.batch,
    learning_rate=RATE,
    lr_scheduler_type="constant",
    max_steps=args.steps,
    logging_steps=5,
    save_steps=10,
    save_total_limit=1,
    use_cpu=not torch.cuda.is_available(),  # Without this, Trainer's workers on CPUs would each train alone.
    ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
    ddp_find_unused_parameters=False,
)
trainer = transformers.Trainer(model, options, train_dataset=samples[8:], eval_dataset=samples[:8])
trainer.train(resume_from_checkpoint=any(args.out.glob("checkpoint-*")))
trainer.log_metrics("eval", trainer.evaluate())
trainer.save_model()
