"""Runs the examples for the trainer libraries on tiny models, first with PyTorch's DDP and then with Poseidon."""

import contextlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import callbacks
import safetensors.torch
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import distributed

from poseidon.torch._checkpoint import library

examples = Path(sys.argv[1])
sys.path.insert(0, str(examples))
distributed.init_process_group("gloo")

SIZES = {"vocab_size": 384, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = {"bos_token_id": 1, "eos_token_id": 1}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZES, **IDS),
    "llama": transformers.LlamaConfig(**SIZES, **IDS, intermediate_size=96, num_key_value_heads=1),
    "falcon": transformers.FalconConfig(**SIZES, **IDS),
}
for name, config in CONFIGS.items() if distributed.get_rank() == 0 else ():
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)
    transformers.ByT5Tokenizer().save_pretrained(name)


def run(script, model, out, *flags, steps=3):
    """A job whose size is not its process group's is left to DDP."""
    os.environ["_POSEIDON_REPLACE_DDP"] = "0" if out.startswith("ddp") else "2"
    distributed.barrier()
    AcceleratorState._reset_state(reset_partial_state=True)
    sys.argv = [script, "--model", model, "--out", out, "--steps", str(steps), *flags]
    runpy.run_path(str(examples / script), run_name="__main__")
    distributed.barrier()
    (file,) = Path(out).glob("*.safetensors")
    return safetensors.torch.load_file(file)


def assert_alike(found, expected):
    """Adam moves a weight by the full rate even if its gradient is all rounding, so a few may differ."""
    assert found.keys() == expected.keys()
    errors = torch.cat([(found[name] - expected[name]).abs().flatten() for name in found])
    assert errors.quantile(0.99) < 1e-6, errors.max()


for number, (script, model, *flags) in enumerate(
    [
        ("with_trainer.py", "gpt2"),
        ("with_trainer.py", "llama", "--lora"),
        ("with_accelerate.py", "falcon"),
        ("with_lightning.py", "llama"),
    ]
):
    assert_alike(*(run(script, model, f"{engine}{number}", *flags) for engine in ("poseidon", "ddp")))

# Each resumes from a checkpoint that the other has made.
if distributed.get_rank() == 0:
    Path("poseidon0").rename("ddp-resumed")
    Path("ddp0").rename("poseidon-resumed")
assert_alike(*(run("with_trainer.py", "gpt2", out, steps=5) for out in ("poseidon-resumed", "ddp-resumed")))

os.environ["_POSEIDON_REPLACE_DDP"] = "2"
AcceleratorState._reset_state(reset_partial_state=True)
# With the callbacks. A real request to stop would end this job too.
for train in (callbacks.under_trainer, callbacks.under_lightning):
    taken = []
    with mock.patch.object(library, "should_stop", lambda taken=taken: taken[-1:] == [2]):
        with contextlib.suppress(SystemExit):
            train(train.__name__, 9, taken.append)
        assert taken == [1, 2]
        resumed = train(train.__name__, 9, taken.append)
    assert taken == list(range(1, 10))
    torch.testing.assert_close(resumed, train("whole-" + train.__name__, 9, taken.append))
print("all alike")
