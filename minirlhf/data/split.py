"""Which rows are held out."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from hashlib import blake2b

import numpy as np

# Digests of ever more of a row: its opening without and with outer spaces, its prompt, all of it.
Keys = tuple[int, ...]


def digest(*parts: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest())


def share_for(wanted: int, rows: int) -> float:
    """A share that gives from half of `wanted` to all of it. A few more rows seldom change it."""
    return wanted / 2 ** math.ceil(math.log2(rows))


def split_by_text(keys: Sequence[Keys], fraction: float, seed: int) -> list[int]:
    """A row's text and the seed give it a number in [0, 1), and those under `fraction` are held.

    So every trainer holds out the same rows of a file, whichever others it drops. The text is the
    least of the row that few others share, and the rows that do share it stay together.
    """
    wanted = math.ceil(fraction * len(keys))
    most = min(2 * wanted, max(wanted, len(keys) // 2), len(keys) - 1)
    sizes = Counter(part for key in keys for part in enumerate(key))
    groups = defaultdict(list)
    for number, key in enumerate(keys):
        if rare := [text for level, text in enumerate(key) if sizes[level, text] <= most]:
            groups[digest(seed, rare[0]) / 2**64].append(number)
    held: list[int] = []
    for draw, group in sorted(groups.items()):
        if held and (draw >= fraction or len(held) + len(group) > most):
            break
        held += group
    return held


def split_by_shuffle(
    keys: Sequence[Sequence[Hashable]], fraction: float, cap: int, seed: int
) -> list[int]:
    """Whole groups in a random order, by the first key of which there are enough values.

    It holds out the very share that is asked for, but other rows for each trainer.
    """
    wanted = min(math.ceil(fraction * len(keys)), cap, len(keys) - 1)
    for level in range(len(keys[0])):
        groups = defaultdict(list)
        for number, key in enumerate(keys):
            groups[key[level]].append(number)
        members = list(groups.values())
        shuffled = [members[i] for i in np.random.default_rng(seed).permutation(len(members))]
        held: list[int] = []
        for group in shuffled[1:]:  # one group is always left to train on
            if len(held) < wanted and len(held) + len(group) <= 2 * wanted:
                held += group
        if 2 * len(held) >= wanted:
            break
    return held
