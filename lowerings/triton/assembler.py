"""Finds the kernels that ptxas would assemble wrongly for Hopper.

A WGMMA reads shared memory through a 64-bit descriptor: an address plus a constant for its layout.
If one address gets two such constants, as when K and then a narrower V pass through one buffer,
ptxas 12.8 can leave the upper half of the second uninitialised. The results are then garbage.
"""

from __future__ import annotations

import re

from compile_attn.lowerings import BuildError

WARPS_WITHOUT_WGMMA = 2  # It takes a group of four.
_FIRST_SOUND_PTX = (9, 1)  # That of ptxas 13.1.
_DESCRIPTOR = re.compile(r"(?:or\.b|add\.s)64\s+%rd\d+, (%rd\d+), (-?\d{19});")


class AssemblerError(BuildError):
    """The kernel must be built with no WGMMA."""


def check_descriptors(ptx: str) -> None:
    version = re.search(r"\.version (\d+)\.(\d+)", ptx)
    if version and tuple(map(int, version.groups())) < _FIRST_SOUND_PTX and "wgmma" in ptx:
        layouts = {(address, int(x) >> 32) for address, x in _DESCRIPTOR.findall(ptx)}
        if len(layouts) > len(dict(layouts)):
            raise AssemblerError("this ptxas would lose a part of a WGMMA's descriptor")
