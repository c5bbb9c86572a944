"""The peers that programs.py starts: each does the job of one of berth's programs.

    python benchmarks/program_peers.py NAME SETTINGS

SETTINGS is a JSON object. The last line of output is the time in seconds without the imports.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
Job = Callable[[], None]

CORES = len(os.sched_getaffinity(0))
# ChatML, with the tags from which transformers makes the mask of the answers.
TAGGED_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% set text = m.content + '<|im_end|>' %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ text }}{% endgeneration %}"
    "{% else %}{{ text }}{% endif %}{{ '\n' }}{% endfor %}"
)


def trained_by(trainer: Any, config: Any, settings: Settings, own: Settings, **more: Any) -> Job:
    """With berth's defaults, and without activation checkpointing or padding, which are slower."""
    import datasets
    import peft
    import torch

    torch.set_num_threads(CORES)
    half = settings["dtype"] == "bf16"

    def job() -> None:
        arguments = config(
            output_dir=settings["out"],
            model_init_kwargs={"dtype": "bfloat16" if half else "float32", "device_map": None},
            use_cpu=True,
            bf16=half,
            gradient_checkpointing=False,
            pad_to_multiple_of=None,
            optim="adamw_torch_fused",
            learning_rate=1e-5,
            max_steps=settings["steps"],
            save_strategy="no",
            report_to="none",
            **own,
        )
        run = trainer(
            model=settings["model"],
            args=arguments,
            train_dataset=datasets.Dataset.from_list(settings["rows"]),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            **more,
        )
        run.train()
        run.save_model()

    return job


def dpo(settings: Settings) -> Job:
    from trl import DPOConfig, DPOTrainer

    own = {"per_device_train_batch_size": settings["batch"], "max_length": None}
    return trained_by(DPOTrainer, DPOConfig, settings, own)


def grpo(settings: Settings) -> Job:
    from trl import GRPOConfig, GRPOTrainer

    def every_other(completions: list[str], **_: Any) -> list[float]:
        return [float(index % 2) for index in range(len(completions))]

    own = {
        "per_device_train_batch_size": settings["batch"] * settings["samples"],
        "num_generations": settings["samples"],
        "max_completion_length": settings["new_tokens"],
        "generation_kwargs": {"min_new_tokens": settings["new_tokens"]},
    }
    return trained_by(GRPOTrainer, GRPOConfig, settings, own, reward_funcs=every_other)


def merge(settings: Settings) -> Job:
    import torch
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    torch.set_num_threads(CORES)

    def job() -> None:
        base = LlamaForCausalLM.from_pretrained(settings["model"], dtype="auto")
        merged = PeftModel.from_pretrained(base, settings["adapter"]).merge_and_unload()
        merged.save_pretrained(settings["out"])

    return job


def prepare(settings: Settings) -> Job:
    import datasets
    from transformers import AutoTokenizer

    def job() -> None:
        tokenizer = AutoTokenizer.from_pretrained(settings["model"])

        def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
            tokens = tokenizer.apply_chat_template(
                batch["messages"], chat_template=TAGGED_TEMPLATE, return_assistant_tokens_mask=True
            )
            return {key: tokens[key] for key in ("input_ids", "assistant_masks")}

        cache = os.path.join(settings["out"], "cache")
        chats = datasets.Dataset.from_json(settings["data"], cache_dir=cache)
        rows = chats.map(tokenize, batched=True, num_proc=CORES, remove_columns="messages")
        rows.save_to_disk(settings["out"])

    return job


if __name__ == "__main__":
    peers = {each.__name__: each for each in (dpo, grpo, merge, prepare)}
    imported = peers[sys.argv[1]](json.loads(sys.argv[2]))
    begin = time.perf_counter()
    imported()
    print(f"\n{time.perf_counter() - begin}")
