"""Finds a checkpoint, or an adapter and its base, and reads their settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .report import refuse

MODEL_FILES = ("*.json", "*.jinja", "*.safetensors", "tokenizer.model")
# Other formats of the same weights: gpt-oss has them in subfolders, and Mistral beside its own.
DUPLICATES = ("*/*", "consolidated*.safetensors*")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def settings_of(file: Path) -> dict[str, Any]:
    """A JSON file's object, which is empty if the file is absent."""
    try:
        settings = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        refuse(f"{file} is not JSON: {error}")
    if not isinstance(settings, dict):
        refuse(f"{file} does not hold a JSON object")
    return settings


def fetch(name: str, revision: str | None = None, patterns: tuple[str, ...] = MODEL_FILES) -> Path:
    """A folder as it is, or else these files of a model on the hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=list(DUPLICATES),
            )
        )
    except Exception as error:  # the types depend on the hub's HTTP client
        refuse(f"{name} is not a folder, and could not be downloaded: {error}")


def base_of(folder: Path) -> tuple[str, str | None] | None:
    """The name and revision of the base model, if the folder holds only an adapter."""
    file = folder / "adapter_config.json"
    if not file.exists() or (folder / "config.json").exists():
        return None
    adapter = settings_of(file)
    name = adapter.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        refuse(f'{file} names no base model in "base_model_name_or_path"')
    # A relative path starts from the working directory, or else from the adapter's parent.
    for path in (Path(name), folder.resolve().parent / name):
        if path.is_dir() and path.resolve() != folder.resolve():
            return str(path), None
    return name, adapter.get("revision")


def tokenizer_source(name: str, folder: Path) -> tuple[str, str | None]:
    """A name and a revision, not a folder: transformers corrects some tokenizers by their name."""
    has_own = any((folder / file).exists() for file in TOKENIZER_FILES)
    return (None if has_own else base_of(folder)) or (name, None)


@dataclass
class Model:
    folder: Path  # a checkpoint or an adapter
    base: Path  # the checkpoint
    tokenizer: tuple[str, str | None]  # its name and revision

    def holder(self, *files: str) -> Path:
        """The adapter's folder if it has one of these files, and else the checkpoint's."""
        return self.folder if any((self.folder / file).exists() for file in files) else self.base

    def config(self) -> dict[str, Any]:
        """With the settings of a multimodal model's decoder at the top level."""
        config = settings_of(self.base / "config.json")
        decoder = config.get("text_config") or {}
        return config | {key: value for key, value in decoder.items() if value is not None}

    def takes_images(self) -> bool:
        return settings_of(self.base / "config.json").get("model_type") == "qwen2_5_vl"

    def context(self) -> int | None:
        """The context length in tokens, as `decoder_config::context` has it, or None if unknown."""
        config, key = self.config(), "original_max_position_embeddings"
        try:
            context = int(config.get("max_position_embeddings") or 0)
            rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
            if rope.get("rope_type", rope.get("type")) == "yarn":
                original = config.get(key) or rope.get(key) or context
                context = max(context, int(original * float(rope.get("factor") or 1)))
        except (AttributeError, TypeError, ValueError) as error:
            refuse(f"{self.base / 'config.json'} has no readable context length: {error}")
        return context if context > 1 else None

    def generation_config(self) -> dict[str, Any]:
        """With `eos_token_id` as a list. Without a file, the special tokens are config.json's."""
        name, outer = "generation_config.json", settings_of(self.base / "config.json")
        config = self.config() | {key: value for key, value in outer.items() if value is not None}
        settings = settings_of(self.holder(name) / name) or {
            key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config
        }
        ends = settings.get("eos_token_id")
        ends = config.get("eos_token_id") if ends is None else ends
        ends = ends if isinstance(ends, list) else [ends]
        return settings | {"eos_token_id": [end for end in ends if end is not None]}


def open_model(name: str, adapter: str | None = None) -> Model:
    """Downloads what is not a folder, an adapter's base too. `adapter` replaces any in `name`."""
    folder = fetch(name)
    base = base_of(folder)
    try:
        model = Model(folder, fetch(*base) if base else folder, tokenizer_source(name, folder))
    except ValueError as error:
        refuse(f"{name} is an adapter, and its base model {error}")
    if adapter:
        model.folder = fetch(adapter)
        if model.holder(*TOKENIZER_FILES) == model.folder:
            model.tokenizer = adapter, None
    return model
