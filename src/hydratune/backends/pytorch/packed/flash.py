"""Flash attention straight on the row of tokens, with no windows and no mask.

It is torch's private operator, since the public `varlen_attn` has no dropout.
"""

import numpy as np
import torch
from torch import Tensor

from hydratune.backends.pytorch.packed.pack import Pack
from hydratune.backends.pytorch.packed.windows import round_up
from hydratune.data.tokens import Tokens

MIN_TOKEN_STEP, STEPS_PER_DOUBLING = 64, 16
MIN_LONGEST = 128  # the kernel's own tile


def serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether torch would give flash attention such heads in training. It pads other sizes, and this does not."""
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or torch.version.hip:
        return False
    heads = torch.empty(1, 1, 1, head_size, device=device, dtype=dtype, requires_grad=True)
    return torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.1, False, False)
    )


class FlashPack(Pack):
    """Its shapes are so coarse that a run meets few, and each can have a CUDA graph."""

    def __init__(
        self, rows: Tokens, read: np.ndarray, device: torch.device, dtype: torch.dtype, training: bool
    ) -> None:
        super().__init__(rows, read, device, dtype, training)
        self.longest = max(1 << (int(rows.lengths.max()) - 1).bit_length(), MIN_LONGEST)  # a bound will do
        # The kernel writes no row outside an example, so the filler is cut into examples too, some of them empty.
        reaches = np.arange(0, _token_step(self.size), self.longest) + self.longest
        filler_ends = np.minimum(len(rows.ids) + reaches, self.size)
        (self.offsets,) = self._upload(np.concatenate([rows.offsets, filler_ends]).astype(np.int32))

    @staticmethod
    def rounded(tokens: int) -> int:
        return round_up(tokens, _token_step(tokens))


def _token_step(tokens: int) -> int:
    return max((1 << tokens.bit_length()) // (2 * STEPS_PER_DOUBLING), MIN_TOKEN_STEP)


def attend(
    qkv_THD: tuple[Tensor, ...], pack: FlashPack, causal: bool, reach: int | None, scale: float, rate: float
) -> Tensor:
    return torch.ops.aten._flash_attention_forward(
        *qkv_THD,
        cum_seq_q=pack.offsets,
        cum_seq_k=pack.offsets,
        max_q=pack.longest,
        max_k=pack.longest,
        dropout_p=rate,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=reach,
        window_size_right=reach,
    )[0]
