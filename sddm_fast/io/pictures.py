"""Photos: decoded by Pillow (tifffile for TIFF's deep colour), written as PNG."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import replacing
from sddm_fast.io.images import ReadOptions, Stack, Window, check_size, quantise, unit_range

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
MAX_PIXELS = 80_000_000
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# EXIF orientation: whether to mirror, and then how many quarter turns anticlockwise.
_TURNS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}


class Picture(Stack):
    pictures = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.paths, self.crop = (path,), options.crop
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise InputError(
                        f"{path} is {image.width}x{image.height}; the limit is {MAX_PIXELS:,} "
                        "pixels. Shrink it"
                    )
                sides = image.height, image.width
                # Pillow reports a TIFF's size already turned.
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
                if image.format != "TIFF" and orientation in range(5, 9):
                    sides = sides[::-1]
                grey = Image.getmodebase(image.mode) == "L"
        channels = options.channels or (1 if grey else 3)
        if channels not in (1, 3):
            raise InputError(f"{path} is a picture, but the model takes {channels} bands")
        self.shape = (channels, *fitted_sides(sides, options))
        if options.size:
            check_size(path, self.shape)

    def _read(self, index: int, window: Window) -> np.ndarray:
        pixels = _decode(self.paths[0])
        colours = 3 if pixels.shape[2] >= 3 else 1
        planes = [pixels[..., c] for c in range(colours)]
        if pixels.shape[2] > colours:
            alpha = unit_range(pixels[..., colours])
            planes = [quantise(unit_range(p) * alpha + (1 - alpha), pixels.dtype) for p in planes]
        image = resize(planes, self.shape[1:], self.crop)
        if self.shape[0] < colours:
            image = np.tensordot(_LUMA, image, 1)[None]
        return np.broadcast_to(image, self.shape)[:, window[0], window[1]]

    def write(
        self, paths: list[Path], images: Iterable[np.ndarray], scale: int, gain: float
    ) -> None:
        (image,) = images
        save_picture(paths[0], image)


def _decode(path: Path) -> np.ndarray:
    """(height, width, channels), upright: grey or RGB, then perhaps alpha."""
    with Image.open(path) as image:
        tags = getattr(image, "tag_v2", {})
        if image.mode in ("RGB", "RGBA") and max(tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8:
            # Pillow would keep only the high byte.
            pixels = tifffile.imread(path, key=0)
            if tags.get(ExifTags.Base.PlanarConfiguration) == 2:
                pixels = np.moveaxis(pixels, 0, -1)
            mirror, turns = _TURNS.get(tags.get(ExifTags.Base.Orientation, 1), (False, 0))
            return np.rot90(pixels[:, ::-1] if mirror else pixels, turns)
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return np.asarray(upright)[..., None]
        return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def fitted_sides(sides: tuple[int, ...], options: ReadOptions) -> tuple[int, ...]:
    zoom = (options.size or min(sides)) / min(sides)
    return tuple(round((min(sides) if options.crop else side) * zoom) for side in sides)


def resize(planes: Iterable[np.ndarray], sides: tuple[int, ...], crop: bool = False) -> np.ndarray:
    """Pillow's bicubic, to floats from 0 to 1; with `crop`, of the central square."""
    size = (sides[1], sides[0])
    resized = []
    for plane in planes:
        if crop:
            side = min(plane.shape)
            top, left = ((length - side) // 2 for length in plane.shape)
            plane = plane[top : top + side, left : left + side]
        values = plane if plane.dtype == np.uint8 else unit_range(plane)
        scaled = unit_range(
            np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BICUBIC))
        )
        # Ringing is cut off, but values that were out of range already stay so, to be refused.
        resized.append(scaled.clip(min(values.min(), 0), max(values.max(), 1)))
    return np.stack(resized)


def to_pillow(image: np.ndarray) -> Image.Image:
    pixels = quantise(image, np.dtype(np.uint8))
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def save_picture(path: Path, image: np.ndarray) -> None:
    with replacing(path) as temporary:
        to_pillow(image).save(temporary, "PNG")
