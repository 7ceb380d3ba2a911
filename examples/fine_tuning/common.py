"""The flags, the model and the data of the three examples here. None of them imports Poseidon."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

CONTEXT = 64
RATE = 1e-4


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model, or its folder")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--batch", type=int, default=2, help=f"a worker's sequences of {CONTEXT} tokens in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("tuned"), help="where the result goes")
    return parser


def load_model(args: argparse.Namespace) -> Any:
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(args.model).train()


def load_samples(args: argparse.Namespace) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
