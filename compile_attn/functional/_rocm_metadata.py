"""The object that carries the options of `attention_prefill` and `attention_decode`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from compile_attn.functional._checks import FLOATS, check_boundaries, check_tensor


@dataclass(eq=False)
class MetaData:
    """The options of a call. Any other object with these attributes serves as well."""

    sm_scale: float = 1.0
    layout: str | None = None
    causal: bool = False
    alibi_slopes: Tensor | None = None

    # Prefill
    bias: Tensor | None = None
    dropout_p: float = 0.0
    return_scores: bool = False
    use_exp2: bool = False  # It changes no result.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlens_q: int | Tensor = 0
    max_seqlens_k: int | Tensor = 0
    varlen: bool = False
    num_contexts: int = 0

    # Decoding
    cache_seqlens: Tensor | int | None = None
    cache_batch_idx: Tensor | None = None
    new_kv: bool = False
    k_new: Tensor | None = None
    v_new: Tensor | None = None

    def set_varlen_params(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
        """Switch to packed sequences. The longest lengths stay tensors, to spare a host sync."""
        sequences = check_boundaries("cu_seqlens_q", cu_seqlens_q).shape[0] - 1
        check_boundaries("cu_seqlens_k", cu_seqlens_k, sequences=sequences)
        self.layout, self.varlen, self.num_contexts = "thd", True, sequences
        self.cu_seqlens_q, self.cu_seqlens_k = cu_seqlens_q, cu_seqlens_k
        self.max_seqlens_q = cu_seqlens_q.diff().max()
        self.max_seqlens_k = cu_seqlens_k.diff().max()

    def need_causal(self) -> None:
        self.causal = True

    def need_alibi(self, alibi_slopes: Tensor, batch: int, nheads: int) -> None:
        shapes = [(nheads,), (batch, nheads)]
        self.alibi_slopes = check_tensor("alibi_slopes", alibi_slopes, shapes, FLOATS)

    def need_bias(
        self, bias: Tensor, batch: int, nheads: int, seqlen_q: int, seqlen_k: int
    ) -> None:
        self.bias = check_tensor(
            "bias", bias, bias_shapes(batch, nheads, seqlen_q, seqlen_k), FLOATS
        )

    def need_dropout(self, dropout_p: float, return_scores: bool) -> None:
        self.dropout_p, self.return_scores = dropout_p, return_scores


def bias_shapes(batch: int, heads: int, queries: int, keys: int) -> list[tuple[int, ...]]:
    return [(b, h, queries, keys) for b in (1, batch) for h in (heads, 1)]
