"""Fine-tunes distilgpt2 with transformers' Trainer, LoRA and gradient checkpointing.

It downloads the model, and needs `accelerate` and `peft`.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import compile_attn

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}  # So that runs can be compared.


def train(texts: list[dict[str, list[int]]], steps: int, compiles: bool) -> list[float]:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager", **NO_DROPOUT)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            torch_compile=compiles,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(get_peft_model(model, lora), settings, train_dataset=texts)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(MODEL)(Path(__file__).read_text())["input_ids"]
    pieces = [tokens[n * args.length : (n + 1) * args.length] for n in range(4)]
    texts = [{"input_ids": piece, "labels": piece} for piece in pieces]
    eager = train(texts, args.steps, compiles=False)

    compile_attn.enable(strict=True)
    losses = train(texts, args.steps, compiles=True)
    print(
        f"the loss falls from {losses[0]:.4f} to {losses[-1]:.4f}, and to {eager[-1]:.4f} in eager"
    )
    torch.testing.assert_close(losses, eager, atol=2e-3, rtol=0)


if __name__ == "__main__":
    main()
