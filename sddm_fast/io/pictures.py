"""Photos: whatever Pillow decodes, written as PNG."""

import functools
import logging
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from sddm_fast.errors import InputError, require
from sddm_fast.io.arrays import Header
from sddm_fast.io.atomic import replacing
from sddm_fast.io.images import Bands, ReadOptions, Stack, Window, check_size, quantise, unit_range
from sddm_fast.io.resizing import fitted_sides, resize, resize_picture
from sddm_fast.io.tiff import Tiff

MAX_PIXELS = 80_000_000
_HEIC_SUFFIXES = (".heic", ".heif", ".hif")
# Pillow knows these, but has no decoder for them, or would run a program. FITS is astropy's.
_NOT_DECODED = {"EPS", "FITS", "IPTC", "MPEG"}
# Their further frames are previews, depth or gain maps, or layers of the one that is read.
_ONE_PICTURE = {"MPO", "PSD", "TIFF"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@functools.cache
def _formats() -> dict[str, str]:
    """Suffix → format."""
    known = Image.registered_extensions()
    stubs = {stub.format for stub in ImageFile.StubImageFile.__subclasses__()}
    decoded = {*Image.OPEN, "MPO"} - stubs - _NOT_DECODED
    return {suffix: name for suffix, name in known.items() if name in decoded}


def is_suffix(suffix: str) -> bool:
    return suffix in _formats() or suffix in _HEIC_SUFFIXES


def _open(path: Path) -> Image.Image:
    formats = set(_formats().values()) - {"MPO"}
    if path.suffix.lower() in _HEIC_SUFFIXES:
        require("pillow_heif", "heic").register_heif_opener()
        formats.add("HEIF")
    return Image.open(path, formats=[name for name in Image.ID if name in formats])


def _orientation(image: Image.Image) -> int:
    """The EXIF turn that is still to make. Pillow makes a TIFF's itself."""
    if image.format == "TIFF":
        return 1
    # To find a PNG's tags, Pillow would decode it.
    quick = image.format == "PNG" and getattr(image, "tile", None) and not _tags_come_last(image)
    return (Image.Image.getexif(image) if quick else image.getexif()).get(
        ExifTags.Base.Orientation, 1
    )


def _tags_come_last(png: Any) -> bool:
    png.fp.seek(png.tile[0][2] - 8)
    while len(head := png.fp.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind != b"IDAT":
            return kind != b"IEND"
        png.fp.seek(length + 4, 1)
    return False


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


class Picture(Stack):
    """A file, or a PIL image with a name in place of the path."""

    pictures, result_suffix = True, ".png"

    def __init__(self, path: Path, image: Image.Image, options: ReadOptions) -> None:
        self.paths, self.crop = (path,), options.crop
        self.orientation, self.deep = _orientation(image), _is_deep_grey(image)
        sides = image.size if self.orientation in range(5, 9) else image.size[::-1]
        channels = options.channels or (1 if Image.getmodebase(image.mode) == "L" else 3)
        if channels not in (1, 3):
            raise InputError(f"{path} is a picture, but the model takes {channels} bands")
        self.stored_sides, self.shape = sides, (channels, *fitted_sides(sides, options))
        if options.size:
            check_size(path, self.shape, options.limit)
        try:
            _transform(image)
        except ValueError as error:
            self.notes = (f"{path} has {error}, and was taken as sRGB",)
        self.profiled = not self.notes

    def _opened(self) -> AbstractContextManager[Image.Image]:
        return _open(self.paths[0])

    def _read(self, index: int, window: Window) -> np.ndarray:
        with self._opened() as picture:
            transform = _transform(picture) if self.profiled else None
            if (deep := _deep_pixels(picture)) is not None:
                image = resize(_flattened(deep, self.orientation), self.shape[1:], self.crop)
            else:
                if transform and picture.mode == "CMYK":
                    picture, transform = transform.apply(picture), None
                picture = _opaque(picture)
                if self.orientation in _UPRIGHT:
                    picture = picture.transpose(_UPRIGHT[self.orientation])
                image = from_pillow(resize_picture(picture, self.shape[1:], self.crop))
        if transform:
            image = from_pillow(transform.apply(to_pillow(image).convert(transform.input_mode)))
        if self.shape[0] < len(image):
            grey = (image == image[0]).all()
            image = image[:1] if grey else np.tensordot(_LUMA, image, 1)[None]
        return np.broadcast_to(image, self.shape)[:, window[0], window[1]]

    def as_picture(self, image: np.ndarray) -> Image.Image:
        """A result. A grey one keeps its source's depth."""
        if self.deep and len(image) == 1:
            return Image.fromarray(quantise(image[0], np.dtype(np.uint16)))
        if len(image) not in (1, 3):
            raise InputError(f"{self.paths[0]}: a result of {len(image)} bands is no picture")
        return to_pillow(image)

    def write(
        self,
        paths: list[Path],
        images: Iterable[np.ndarray],
        gain: float = 1.0,
        bands: Bands | None = None,
    ) -> None:
        (image,) = images
        with replacing(paths[0]) as temporary:
            self.as_picture(image).save(temporary, "PNG")


class HeldPicture(Picture):
    def __init__(self, name: str, image: Image.Image, options: ReadOptions) -> None:
        _check_pixels(Path(name), image)
        super().__init__(Path(name), image, options)
        self.image = image

    def _opened(self) -> AbstractContextManager[Image.Image]:
        return nullcontext(self.image)


class Plane(Tiff):
    """A grey picture of over 8 bits, as measurements. Results need floats, so they are TIFFs."""

    result_suffix = ".tif"

    def _header(self, key: str | None) -> Header:
        with _open(self.paths[0]) as image:
            self.orientation = _orientation(image)
            return image.size[::-1], np.dtype(np.float32)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with _open(self.paths[0]) as image:
            yield np.asarray(image)


def _check_pixels(path: Path, image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(
            f"{path} is {image.width}x{image.height}; the limit is {MAX_PIXELS:,} pixels. Shrink it"
        )


def open_picture(path: Path, options: ReadOptions) -> Stack:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        image = _open(path)
    with image:
        _check_pixels(path, image)
        frames = getattr(image, "n_frames", 1)
        if frames > 1 and image.format not in _ONE_PICTURE:
            raise InputError(
                f"{path} holds {frames} frames: save them as separate pictures "
                "(--same-noise keeps their results from flickering)"
            )
        stack: Stack
        if _is_deep_grey(image) and not options.pictures:
            stack = Plane(path, options)
        elif options.pictures is False:
            raise InputError(f"{path} is a picture, but the model takes physical units")
        else:
            stack = Picture(path, image, options)
        if frames > 1 and image.format != "PSD":
            stack.notes += (f"{path}: used its main picture, and not the {frames - 1} beside it",)
        return stack


def _transform(image: Image.Image) -> Any:
    if not (profile := image.info.get("icc_profile")):
        return None
    from sddm_fast.io.colour import to_srgb  # few pictures need lcms

    transform = to_srgb(profile)
    fitting = {"CMYK": ("CMYK",), "L": ("L", "RGB"), "LA": ("L", "RGB")}.get(image.mode, ("RGB",))
    if transform and transform.input_mode not in fitting + ("L",) * _is_deep_grey(image):
        raise ValueError("a colour profile for other channels")
    return transform


def _deep_pixels(image: Any) -> np.ndarray | None:
    """(height, width, channels) if there are over 8 bits. Pillow keeps colour's high byte alone."""
    if _is_deep_grey(image):
        pixels = np.asarray(image)
        pixels = pixels.clip(0, 65535).astype(np.uint16) if image.mode == "I" else pixels
        if bits := getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample):
            pixels = pixels / np.float32(4095) if bits == (12,) else pixels
        return pixels[..., None]
    if image.mode not in ("RGB", "RGBA") or not (getattr(image, "filename", "") and image.tile):
        return None
    if image.format == "PNG" and ";16" in image.tile[0][3]:
        import imagecodecs

        logging.getLogger("imagecodecs").setLevel("ERROR")  # it warns of every interlaced file
        return imagecodecs.png_decode(Path(image.filename).read_bytes())
    if image.format == "TIFF" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))) > 8:
        import tifffile

        pixels = tifffile.imread(image.filename, key=0)
        if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
            pixels = np.moveaxis(pixels, 0, -1)
        return np.dstack(_turned(pixels, image.tag_v2.get(ExifTags.Base.Orientation, 1)))
    return None


def _turned(pixels: np.ndarray, orientation: int) -> list[np.ndarray]:
    planes = list(np.moveaxis(pixels, -1, 0))
    if orientation not in _UPRIGHT:
        return planes
    return [np.asarray(Image.fromarray(p).transpose(_UPRIGHT[orientation])) for p in planes]


def _flattened(pixels: np.ndarray, orientation: int) -> list[np.ndarray]:
    """Upright planes, over white."""
    planes = _turned(pixels, orientation)
    if len(planes) % 2:
        return planes
    alpha = unit_range(planes.pop())
    return [unit_range(plane) * alpha + (1 - alpha) for plane in planes]


def _opaque(picture: Image.Image) -> Image.Image:
    """L or RGB, over white."""
    if not picture.has_transparency_data:
        return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white


def from_pillow(picture: Image.Image) -> np.ndarray:
    return unit_range(np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1))


def to_pillow(image: np.ndarray) -> Image.Image:
    pixels = quantise(image, np.dtype(np.uint8))
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
