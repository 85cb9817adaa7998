"""Data that holds two domains, and would give a wrong model if it were taken as one."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.collection import Collection

_OPPOSITES = [
    {*words.split()}
    for words in (
        *("A B", "source target", "input target", "input output", "input gt", "low gt", "lr hr"),
        *("lq gt", "lq hq", "low high", "noisy clean", "noisy gt", "blur sharp", "sdss cfhtls"),
    )
]
_WORD = re.compile(
    r"(?i:(?<=train)|(?<=test)|(?<=val))[ABab]\b|(?<![A-Za-z])[A-Za-z]+(?<![a-z][AB])"
)
_LOOKED_AT = 7  # pictures


def check_one_domain(path: Path, names: list[str]) -> None:
    """Refuses folders or files whose names differ in one word, as trainA and trainB do."""
    twins: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        for word in _WORD.finditer(name):
            before, rest = name[: word.start()], name[word.end() :].partition("/")[0]
            letter = len(word[0]) == 1 and (word[0].isupper() or before[-1:].isalpha())
            twins[before, rest][word[0].upper() if letter else word[0].lower()].append(
                before + word[0] + rest
            )
    found = [list(sides.values()) for sides in twins.values() if set(sides) in _OPPOSITES]
    if 2 * sum(len(side) for sides in found for side in sides) > len(names):
        first, second = (side[0] for side in max(found, key=lambda sides: len(sides[0])))
        raise InputError(
            f"{path} holds two domains, as in {first} and {second}: name the one to learn, in a "
            "folder or stack of its own. If they are pairs, give the other as --condition"
        )


def _is_two_pictures(picture: np.ndarray) -> bool:
    """Whether it breaks in the middle; or is two squares, and does not plainly go on across it."""
    _, height, width = picture.shape
    picture = picture[:, :: max(height // 256, 1)]
    left, right = (picture[:, :, width // 2 + i] for i in (-1, 0))
    steps = np.abs(np.diff(picture, axis=2)).mean((0, 1))
    if steps[width // 2 - 1] > 3 * np.percentile(steps, 90) + 0.02:
        return True
    left, right = (x - x.mean(1, keepdims=True) for x in (left, right))
    goes_on = (left * right).sum() > 0.5 * np.sqrt((left**2).sum() * (right**2).sum())
    return width == 2 * height and not goes_on


def check_not_side_by_side(pictures: Collection) -> None:
    """`pictures` are at their own size."""
    wide = [s for s in pictures.stacks if s.shape[2] % 2 == 0 and s.shape[2] > 1.4 * s.shape[1]]
    if 10 * len(wide) < 9 * len(pictures.stacks):
        return
    votes: list[bool] = []
    for index in np.unique(np.linspace(0, len(pictures) - 1, _LOOKED_AT).astype(int)):
        with suppress(InputError):  # it is named later
            votes.append(_is_two_pictures(pictures.read(index)[0]))
        if votes == [False, False]:
            return
    if 2 * sum(votes) > len(votes):
        raise InputError(
            f"{pictures.path} seems to hold A|B pictures, each a pair side by side: pass "
            "--side-by-side (with --swap if the target is on the left), or else --no-side-by-side"
        )
