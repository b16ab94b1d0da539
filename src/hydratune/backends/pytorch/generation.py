"""Greedy generation in batches, with the stock model's key-value cache."""

from typing import Any

import numpy as np
import torch
import transformers as hf

from hydratune.data.tokens import microbatches

BATCH_TOKENS = 16_384  # prompts and answers together, which bounds the cache


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], max_new_tokens: int, end_id: int) -> list[list[int]]:
    """Each prompt's continuation, without its end token. A prompt that leaves no room loses its start."""
    positions = getattr(model.config, "max_position_embeddings", None) or 2**31
    max_new_tokens = min(max_new_tokens, positions // 2)
    prompts = [prompt[max_new_tokens - positions :] for prompt in prompts]
    settings = hf.GenerationConfig(
        max_new_tokens=max_new_tokens, do_sample=False, use_cache=True, eos_token_id=end_id, pad_token_id=end_id
    )
    model.eval()
    answers: list[list[int]] = [[] for _ in prompts]
    lengths = np.array([len(prompt) for prompt in prompts])
    for rows in microbatches(lengths + max_new_tokens, BATCH_TOKENS, padded=True):
        width = int(lengths[rows].max())
        ids = torch.tensor([[end_id] * (width - lengths[row]) + prompts[row] for row in rows], device=model.device)
        mask = torch.from_numpy(np.arange(width) >= width - lengths[rows, None]).to(ids)
        written = model.generate(input_ids=ids, attention_mask=mask, generation_config=settings)[:, width:]
        for row, answer in zip(rows, written.tolist(), strict=True):
            answers[row] = answer[: answer.index(end_id)] if end_id in answer else answer
    return answers
