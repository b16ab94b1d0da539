"""Training from a source that is never held in memory."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, count, islice, pairwise

from hydratune.data.augment import Augmenter, augment
from hydratune.data.examples import Example
from hydratune.data.feed import Step
from hydratune.data.splits import text_key
from hydratune.data.tokens import Tokens
from hydratune.errors import UserError

VALID_ROWS = 1_000
ENCODE_ROWS = 256


def hold_out_from_stream(examples: Iterable[Example], fraction: float, seed: int) -> list[Example]:
    """The first rows whose text hashes into `fraction`, so that every pass agrees on them."""

    def is_held(example: Example) -> bool:
        return random.Random(zlib.crc32(text_key(example, pairs=False).encode(), seed)).random() < fraction

    return list(islice(filter(is_held, examples), VALID_ROWS))


def shuffled(examples: Iterable[Example], size: int, rng: random.Random) -> Iterator[Example]:
    examples = iter(examples)
    buffer = list(islice(examples, size))
    for example in examples:
        place = rng.randrange(size)
        yield buffer[place]
        buffer[place] = example
    rng.shuffle(buffer)
    yield from buffer


@dataclass
class StreamFeed:
    """Epochs over a stream. Resuming replays it, which restores the position and the shuffle buffer exactly."""

    read: Callable[[], Iterator[Example]]
    encode: Callable[[list[Example]], Tokens]
    augmenters: list[Augmenter]
    batch_size: int
    seed: int
    buffer_size: int
    rows: int | None = None  # how many examples an epoch has, where that is known without tokenizing

    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size) if self.rows else sum(1 for _ in self._batches(1))

    def steps(self, after: int) -> Iterator[Step]:
        number = 0
        for epoch in count(1):
            first = number
            for batch, following in pairwise(chain(self._batches(epoch), [None])):
                number += 1
                if number > after and batch is not None:
                    yield Step(number, epoch, following is None, batch)
            if number == first:
                raise UserError("The stream has no training rows. Check data.path and the columns.")

    def _batches(self, epoch: int) -> Iterator[Tokens]:
        rng = random.Random(f"{self.seed} {epoch}")
        left_over: list[Tokens] = []
        for examples in batched(shuffled(self.read(), self.buffer_size, rng), ENCODE_ROWS):
            encoded = self.encode([augment(example, self.augmenters, rng) for example in examples])
            batches = list(Tokens.join([*left_over, encoded]).chunks(self.batch_size))
            yield from batches[:-1]
            left_over = batches[-1:]
        yield from left_over
