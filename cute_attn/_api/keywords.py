"""The types of the keywords, for the overloads that tell a result's type from `return_lse`."""

from typing import TypedDict

from torch import Tensor


class ScoreKeywords(TypedDict, total=False):
    scale: float | None
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    kernel: str
    batch_invariant: bool


class DescaleKeywords(TypedDict, total=False):
    q_descale: Tensor | float | None
    k_descale: Tensor | float | None
    v_descale: Tensor | float | None


class TrainingKeywords(ScoreKeywords, total=False):
    enable_gqa: bool
    causal_align: str
    deterministic: bool | None
    precision: str | None


class SdpaKeywords(TrainingKeywords, DescaleKeywords, total=False):
    bias: Tensor | None


class VarlenKeywords(TrainingKeywords, total=False):
    dropout_p: float
    is_causal: bool


class CacheKeywords(ScoreKeywords, DescaleKeywords, total=False):
    key: Tensor | None
    value: Tensor | None
    is_causal: bool


class KvcacheKeywords(CacheKeywords, total=False):
    block_table: Tensor | None


class PagedKeywords(CacheKeywords, total=False):
    draft_mask: Tensor | None
    out: Tensor | None
