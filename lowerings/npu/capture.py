"""Says which requests a device graph can record. A graph holds no step that needs the host."""

from __future__ import annotations

from compile_attn.lowerings.npu.corrections import masked_rows
from compile_attn.lowerings.npu.request import Request


def unsupported_reason(request: Request) -> str | None:
    """Why the vendor cannot run a request that is being captured."""
    dropout = request.variant.dropout
    if dropout and request.call.captured[dropout.seed_slot].dim() == 0:  # No lowering can help.
        raise RuntimeError(
            "attention with dropout on Ascend takes its seed from the host, so a device graph "
            "would drop the same pairs in every replay. Use torch.compile's "
            'mode="reduce-overhead", which leaves it out of the graph, or compile_attn.exclude()'
        )
    need = _need_of_the_host(request)
    return need and f"Ascend needs {need} known on the host, which a device graph cannot do"


def suits(request: Request) -> bool:
    """Whether a request is as fast in a graph. Packed documents would need a stored mask."""
    return _need_of_the_host(request) is None and not request.may_hold_documents


def _need_of_the_host(request: Request) -> str | None:
    """What the host would have to read from the device for this request, if anything."""
    if request.is_by_query:
        return "each query's keys"
    if request.variant.dropout:
        return "the seed of dropout"
    may_have_empty_rows = not request.band.leaves_each_row_a_key
    is_copied = not request.call.spec.wants_statistics  # Only forward copies the keys first.
    if not masked_rows.has_closed_form(request, may_have_empty_rows, is_copied):
        return "the fully masked rows"
    return None
