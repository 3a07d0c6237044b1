"""Decoding: a `Site` goes in, and one that reads its KV cache as that is stored comes out.

Its call has a `Cache`, so a step neither joins nor converts the whole cache. Read in this order:

    this file   when that is possible, and when it is the faster way
    latent      MLA, whose keys start with their values
    quantised   keys and values of 8 bits
"""

from __future__ import annotations

from dataclasses import replace

from compile_attn._torch.fakes import guard_on_range
from compile_attn.patterns.axes import extent, hint
from compile_attn.patterns.caches.latent import with_latent_keys
from compile_attn.patterns.caches.quantised import with_quantised_cache
from compile_attn.patterns.limits import WIDE_HEAD_DIM
from compile_attn.patterns.lookups.indexed import in_stored_precision
from compile_attn.patterns.refusal import falling_back
from compile_attn.patterns.site import Part, Site, product_dtype

_MOST_ROWS = 256  # That share a key. With more, the prefill kernels gain more than a copy costs.


def with_stored_cache(site: Site) -> Site | None:
    """The site with a latent or quantised cache read in place. None if it has no such cache."""
    returns_weights = any(x.kind == "weights" for x in site.byproducts)
    is_plain = site.result.value.distributed is None and not site.step.modes.entered
    if site.has_backward or returns_weights or not is_plain:
        return None
    for each in filter(None, (in_stored_precision(site), site)):
        parts = tuple(_as_stored(each, part) for part in each.parts)
        if any(part.has_cache for part in parts):
            return replace(each, parts=parts)
    return None


def beats_a_copy(site: Site) -> bool:
    """Whether a site from `with_stored_cache` is the faster one, with its keys in order."""

    def is_faster(part: Part) -> bool:
        if any(x.spans is None for x in (part.products[0].key, part.values) if x):
            return False  # Only a lookup can read these.
        head_dim = sum(hint(extent(x.features)) for x in part.latent or part.products)
        rows = extent(axis for axis in site.outer if axis not in part.keyed_axes)
        return head_dim > WIDE_HEAD_DIM or guard_on_range(rows <= _MOST_ROWS)

    return all(is_faster(part) for part in site.parts if part.has_cache and not part.places)


def _as_stored(site: Site, part: Part) -> Part:
    if not (part.products and part.values) or product_dtype(site, part) != site.values_dtype:
        return part
    with falling_back("read a latent cache in place"):
        part = with_latent_keys(site, part)
    with falling_back("read a quantised cache in place"):
        part = with_quantised_cache(site, part)
    return part
