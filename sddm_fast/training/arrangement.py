"""Data that is laid out so that it would give a wrong model if it were taken as it comes."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io import fits, tiff
from sddm_fast.io.collection import Collection
from sddm_fast.io.find import Source, suffix_of
from sddm_fast.io.images import Bands

_OPPOSITES = """A/B source/target input/target input/output input/gt low/gt lr/hr lq/gt
lq/hq low/high noisy/clean noisy/gt blur/sharp sdss/cfhtls image/mask images/masks
images/labels sci/wht"""
# A run of letters, or the A of trainA.
_WORD = re.compile(
    r"(?i:(?<=train)|(?<=test)|(?<=val))[ABab]\b|(?<![A-Za-z])[A-Za-z]+(?<![a-z][AB])"
)
_BAND = re.compile(r"[^\W_]+")
_USUAL_BANDS = "ugrizy"
_LOOKED_AT = 7  # pictures
_DIM = 2**14 / 2**16  # of the full range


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
    opposites = [set(words.split("/")) for words in _OPPOSITES.split()]
    found = [list(sides.values()) for sides in twins.values() if set(sides) in opposites]
    if 2 * sum(len(side) for sides in found for side in sides) > len(names):
        first, second = (side[0] for side in max(found, key=lambda sides: len(sides[0])))
        raise InputError(
            f"{path} holds two domains, as in {first} and {second}: name the one to learn, in a "
            "folder or stack of its own. If they are pairs, give the other as --condition"
        )


def with_bands(sources: list[Source], bands: Bands) -> tuple[list[Source], list[str]]:
    """Of FITS files per band, those of the bands that are named; and a line for the user."""
    # Files not yet joined, by what stands round a word of their names, and then by that word.
    families: dict[tuple[str, str], dict[str, Source]] = defaultdict(dict)
    for source in sources:
        if not source.family and suffix_of(source.paths[0]).lower() in fits.SUFFIXES:
            for word in _BAND.finditer(source.name):
                families[source.name[: word.start()], source.name[word.end() :]][word[0]] = source
    joined, spare = {source.family for source in sources}, set()
    for family, files in families.items():
        if not bands and len(files) > 1 and set(files) <= set(_USUAL_BANDS):
            names = ",".join(band for band in _USUAL_BANDS if band in files)
            return sources, [f"Each band's file is an image of its own: --bands {names} joins them"]
        if family in joined or (len(bands) == 1 and bands[0] in files):
            spare |= {source for band, source in files.items() if band not in bands}
    note = f"Passed over {len(spare)} files of other bands than {','.join(bands)}"
    return [source for source in sources if source not in spare], [note] if spare else []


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


def with_depth(pictures: Collection) -> Collection:
    """Colour TIFFs that use little of their 16 bits, as a 12-bit camera's do, as measurements."""
    if not all(stack.paths[0].suffix.lower() in tiff.SUFFIXES for stack in pictures.stacks):
        return pictures
    if any(image.max() > _DIM for image in islice(pictures.readable([]), _LOOKED_AT)):
        return pictures
    options = replace(pictures.options, pictures=False)
    with suppress(InputError):
        measured = Collection(pictures.path, options, options.bands, sources=pictures.sources)
        if all(getattr(stack, "dtype", None) == np.uint16 for stack in measured.stacks):
            return measured
    return pictures
