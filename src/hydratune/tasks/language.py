"""Causal language modelling, on prompts with answers or on plain text."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from hydratune.data.examples import Example
from hydratune.data.tokens import Tokens
from hydratune.errors import UserError
from hydratune.tasks.base import Metrics, Outcomes, Task

_CJK = "\u3000-\u303f\u3400-\u9fff\uff00-\uffef"


class LanguageTask(Task):
    main_metric = "loss"

    @cached_property
    def end_id(self) -> int:
        """The token that ends an answer or a document. A tokenizer made for BERT has [SEP] and no EOS."""
        for token in (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id):
            if token is not None:
                return token
        raise UserError("The tokenizer of model.name has no EOS or [SEP] token to end a text with. Add one to it.")

    @cached_property
    def start_ids(self) -> list[int]:
        """The BOS or [CLS] that the tokenizer puts first, if it does."""
        first = self.tokenizer("a")["input_ids"][0]
        return [first] if first in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id) else []

    def targets(self, examples: Sequence[Example]) -> None:
        return None

    def outcomes(self, rows: Tokens, scores: np.ndarray) -> Outcomes:
        counts = np.bincount(rows.example_of_token, weights=rows.marks, minlength=len(rows))
        return Outcomes(scores[:, 0].astype(np.float64), counts, counts, np.zeros(len(rows)))

    def prompts(self, examples: Sequence[Example]) -> list[list[int]]:
        """What the model is given before it writes."""
        return [self.start_ids + ids for ids in self._plain_ids([example.text for example in examples])]

    def continuations(
        self, examples: Sequence[Example], generate: Callable[[list[list[int]]], list[list[int]]]
    ) -> list[str]:
        return [self.decode(ids) for ids in generate([prompt[-self.max_length :] for prompt in self.prompts(examples)])]

    def decode(self, ids: list[int]) -> str:
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if self.tokenizer.eos_token is None:  # BERT's tokenizer puts spaces around every Chinese character
            text = re.sub(f"(?<=[{_CJK}]) | (?=[{_CJK}])", "", text)
        return text

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _metrics(self, outcomes: Outcomes) -> Metrics:
        tokens = int(outcomes.expected.sum())
        loss = float(outcomes.loss.sum()) / max(tokens, 1)
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "scored_tokens": tokens}


class PromptAnswer(LanguageTask):
    kind = "qa"

    @property
    def is_chat(self) -> bool:
        return bool(self.data.chat_template and self.tokenizer.chat_template)

    @cached_property
    def end_id(self) -> int:
        if self.is_chat:  # a chat model ends its turn with a token that need not be its EOS
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
            ending = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2]
            special = [token for token in self._plain_ids([ending])[0] if token in self.tokenizer.added_tokens_decoder]
            if special:
                return special[0]
        return super().end_id

    def prompts(self, examples: Sequence[Example]) -> list[list[int]]:
        if self.is_chat:
            chats = [[{"role": "user", "content": example.text}] for example in examples]
            texts = self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
            return self._plain_ids(texts)
        # BERT's tokenizer drops white space, and the model must still see where the prompt ends.
        boundary = [] if self._plain_ids([self.data.joiner])[0] else [self.end_id]
        joined = [example._replace(text=example.text + self.data.joiner) for example in examples]
        return [ids + boundary for ids in super().prompts(joined)]

    def _tokenize(self, examples: Sequence[Example], max_length: int) -> Tokens:
        ids, marks = [], []
        answers = self._plain_ids([example.second or "" for example in examples])
        for prompt, answer in zip(self.prompts(examples), answers, strict=True):
            # A long prompt loses its start, so that the answer always has room. A cut answer gets no end token.
            prompt = prompt[-max(max_length - len(answer) - 1, max_length // 2) :]
            ids.append([*prompt, *answer, self.end_id][:max_length])
            unscored = len(prompt) if self.data.loss_on == "answer" else 1
            marks.append([0] * unscored + [1] * (len(ids[-1]) - unscored))
        return Tokens.from_lists(ids, marks)


class PlainText(LanguageTask):
    kind = "text"

    def _tokenize(self, examples: Sequence[Example], max_length: int) -> Tokens:
        """Documents end to end, cut into blocks. Blocks overlap by a token, so that each is predicted once."""
        stream = Tokens.from_lists([[*ids, self.end_id] for ids in self.prompts(examples)]).ids.tolist()
        blocks = [stream[start : start + max_length] for start in range(0, len(stream) - 1, max_length - 1)]
        return Tokens.from_lists(blocks, [[0] + [1] * (len(block) - 1) for block in blocks])
