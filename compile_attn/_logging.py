"""Reads COMPILE_ATTN_LOG, which turns the loggers on with no change to the program."""

from __future__ import annotations

import logging
import os
import warnings

_CHOICES = {
    "info": ("compile_attn", logging.INFO),
    "debug": ("compile_attn", logging.DEBUG),
    "kernels": ("compile_attn.kernels", logging.DEBUG),
}


def configure_from_environment() -> None:
    if not (choice := os.environ.get("COMPILE_ATTN_LOG", "").strip().lower()):
        return
    if choice not in _CHOICES:
        warnings.warn(f"COMPILE_ATTN_LOG is {choice!r}, not one of {list(_CHOICES)}", stacklevel=2)
        return
    name, level = _CHOICES[choice]
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("compile_attn: %(message)s"))
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    logger.setLevel(level)
