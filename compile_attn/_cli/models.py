"""Loads a HuggingFace model, and makes up inputs for it."""

from __future__ import annotations

import argparse
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compile_attn._cli.output import CommandError, first_line, is_out_of_memory

_DEFAULT_LENGTH = 512
_RESERVED_POSITIONS = 2  # Some models count from two.


def is_script(name: str) -> bool:
    return name.endswith(".py")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CommandError(
            "a model needs transformers, which `pip install 'transformers>=5'` installs, as does"
            " the extra compile-attn[hf]"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def device_of(args: argparse.Namespace) -> torch.device:
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CommandError(f"cannot use the device {name!r}: {first_line(error)}") from error
    if device.type == "meta":
        raise CommandError("cannot use the device 'meta': masks and positions need real data")
    return device


def read_config(args: argparse.Namespace) -> Any:
    path, transformers = Path(args.model), import_transformers()
    if path.is_dir() and not (path / "config.json").is_file():
        raise CommandError(f"the folder {path} has no config.json")
    if not path.exists() and args.model.startswith((".", "~", os.sep)):
        raise CommandError(f"there is no folder {args.model}")
    try:
        config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    except Exception as error:
        raise CommandError(
            f"cannot read the config of {args.model}: {first_line(error)}"
        ) from error
    for part in _parts_of(config) if args.layers else ():
        _keep_layers(part, args.layers)
    return config


def from_config(config: Any, args: argparse.Namespace, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    options, device = _options(args, dtype), device_of(args)
    try:
        with device:
            return import_transformers().AutoModel.from_config(config, **options).eval()
    except Exception as error:
        raise CommandError(f"cannot build {args.model}: {first_line(error)}") from error


def with_weights(
    config: Any, args: argparse.Namespace, dtype: torch.dtype
) -> tuple[nn.Module, bool]:
    """The model, and whether it is pretrained. A config that stands alone gets random weights."""
    path = Path(args.model)
    suffixes = {x.suffix for x in path.iterdir()} if path.is_dir() else set()
    if path.exists() and suffixes.isdisjoint({".safetensors", ".bin"}):
        return from_config(config, args, dtype), False
    options = _options(args, dtype) | {"config": config}
    try:
        model = import_transformers().AutoModel.from_pretrained(args.model, **options)
    except Exception as error:
        raise CommandError(f"cannot load {args.model}: {first_line(error)}") from error
    return model.to(device_of(args)).eval(), True


def inputs_for(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    """The fewest kinds of input that the model runs on."""
    errors = []
    for inputs in _attempts(model, args):
        try:
            with torch.no_grad():
                model(**inputs)
            if (device := device_of(args)).type != "cpu":  # A kernel's assertion comes late.
                torch.get_device_module(device).synchronize(device)
            return inputs
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(first_line(error))
            if "device-side assert" in errors[-1]:  # The device is of no more use.
                break
    raise CommandError(_why_not(model, args, errors))


def _why_not(model: Any, args: argparse.Namespace, errors: list[str]) -> str:
    """The error for a model that does not run. It names the option that is the likely cause."""
    cause = errors[0] if errors else "it takes no tokens, images or audio"
    if errors and _is_too_long(model, args):
        positions = _positions(model.config, is_decoder=True)
        return (
            f"{args.model} does not run with --length {args.length} ({cause}); its config has"
            f" {positions} positions, so try --length {positions - _RESERVED_POSITIONS}"
        )
    if model.dtype != torch.float32 and re.search("dtype|scalar type|Half|BFloat16", cause):
        dtype = str(model.dtype).removeprefix("torch.")
        return f"{args.model} does not run in {dtype} ({cause}); try --dtype float32"
    given = [f"--{name}" for name in ("length", "layers", "attn") if errors and vars(args)[name]]
    other = f"leave out {' or '.join(given)}, or " if given else ""
    return (
        f"{args.model} does not run on made-up inputs ({cause}); {other}call it from a script"
        " instead"
    )


def _positions(config: Any, is_decoder: bool) -> int:
    """The most tokens that the config allows, or 0. With rotary positions, more will run."""
    text = config.get_text_config()
    limit = getattr(text, "max_target_positions", None) if is_decoder else None
    limit = limit or getattr(text, "max_position_embeddings", None) or 0
    return limit if limit >= 8 else 0


def _is_too_long(model: Any, args: argparse.Namespace) -> bool:
    positions = _positions(model.config, is_decoder=True)
    return positions > 0 and (args.length or 0) > positions - _RESERVED_POSITIONS


def _options(args: argparse.Namespace, dtype: torch.dtype) -> dict[str, Any]:
    return {"dtype": dtype, "attn_implementation": args.attn, "trust_remote_code": False}


def _parts_of(config: Any) -> list[Any]:
    """A config and all the configs nested in it."""
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(part for x in inner if x is not None for part in _parts_of(x))]


def _keep_layers(config: Any, count: int) -> None:
    before = getattr(config, "num_hidden_layers", None)
    for name in ("num_hidden_layers", "decoder_layers", "num_decoder_layers"):
        if isinstance(layers := getattr(config, name, None), int):
            setattr(config, name, min(layers, count))
    for name, setting in list(vars(config).items()):
        if name.endswith("layer_types") and isinstance(setting, list) and len(setting) == before:
            setattr(config, name, setting[:count])


def _attempts(model: Any, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Sets of inputs to try, each with one more kind: tokens, images, audio."""
    accepted = inspect.signature(model.forward).parameters
    config, batch, device = model.config, args.batch, device_of(args)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(device, model.dtype)

    def tokens(prefix: str = "") -> dict[str, Tensor]:
        positions = _positions(config, is_decoder=bool(prefix))
        room = positions - _RESERVED_POSITIONS if positions else _DEFAULT_LENGTH
        shape = (batch, args.length or min(_DEFAULT_LENGTH, room))
        length, words = shape[1], min(config.get_text_config().vocab_size, 1000)
        ids = torch.randint(min(3, words - 1), words, shape, generator=generator)
        mask = torch.ones_like(ids)
        mask[1:][-1:, (3 * length + 3) // 4 :] = 0  # The last of several is padded.
        return {f"{prefix}input_ids": ids.to(device), f"{prefix}attention_mask": mask.to(device)}

    kinds: list[dict[str, Any]] = []
    if "input_ids" in accepted:
        kinds.append(tokens())
    vision = getattr(config, "vision_config", None) or config
    if "pixel_values" in accepted:
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        kinds.append({"pixel_values": noise(getattr(vision, "num_channels", 3), *sides)})
    if "input_values" in accepted:
        kinds.append({"input_values": noise(32000)})
    if "input_features" in accepted and hasattr(config, "max_source_positions"):
        kinds.append(
            {"input_features": noise(config.num_mel_bins, 2 * config.max_source_positions)}
        )
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if "decoder_input_ids" in accepted:
        inputs |= tokens("decoder_")
    for kind in kinds:
        inputs = inputs | kind
        yield inputs
