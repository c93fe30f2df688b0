"""Reads image file headers: size, orientation, bit depth and the cost of decoding."""

import io
import json
import re
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

from inference_kit.errors import BadRequest, TooLarge, format_value
from inference_kit.options import Options
from inference_kit.runtime import budget, threads
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.nested import decode_base64

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
OPEN_FILE_BYTES = 32 << 10  # held by Pillow and its decoder for each open file
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some others run subprocesses
_MAX_SIDE = 65_535  # JPEG's limit; Pillow's resize tables grow with each side
_MAX_SCANS = 1000  # of a progressive JPEG; encoders write about ten, and each visits every pixel
_PEAK_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 16, "TIFF": 12}  # 4 for other formats
_EXIF_EXPANSION = 32  # worst case, from an EXIF block to Pillow's table of its tags
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xdb-\xfe]")  # a marker with a length, except a scan
_BASE64 = re.compile(rb"data:|[\w+/\s-]{24}")  # no image file starts with this much text
_HEIC = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cx]|mif1|msf1)(?!.{0,48}avif)")
_ORIENTATION, _BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 274, 258, 284  # EXIF and TIFF tags
_TILE_WIDTH, _TILE_LENGTH, _SAMPLE_FORMAT = 322, 323, 339


@dataclass(frozen=True)
class ImageFile:
    """An open image whose pixels are not decoded yet."""

    image: Any  # Pillow's
    data: bytes
    size: tuple[int, int]  # width and height after EXIF transposition
    orientation: int = 1  # EXIF's value; 5 to 8 swap width and height
    bits: int = 8  # per channel
    is_signed: bool = False
    is_high_depth: bool = False  # it has more than 8 bits, and all of them can be read

    @property
    def max_value(self) -> int:
        """The value of white. A signed image holds measurements, taken as levels of 0 to 255."""
        return 255 if self.is_signed else (1 << self.bits) - 1

    @property
    def is_jpeg(self) -> bool:
        return self.image.format in ("JPEG", "MPO")  # phones write MPO: a JPEG with extra frames

    @property
    def may_be_slow(self) -> bool:
        """Whether decoding can take long even if the image has few pixels."""
        is_simple = self.image.format == "PNG" or (self.is_jpeg and not self._has_several_scans())
        return not is_simple or len(self.data) > 1 << 20

    def estimate_decoder_bytes(self) -> int:
        byte_count = prod(self.size) * _PEAK_BYTES_PER_PIXEL.get(self.image.format, 4)
        if self.image.format == "TIFF":  # a tile may be larger than its image
            tags = self.image.getexif()
            byte_count += 8 * int(tags.get(_TILE_WIDTH, 0)) * int(tags.get(_TILE_LENGTH, 0))
        elif self.is_jpeg and self._has_several_scans():  # all coefficients stay until the last
            byte_count += prod(self.size) * 2 * len(self.image.getbands())
        return byte_count

    def _has_several_scans(self) -> bool:
        """Return False only if a JPEG's first scan is known to hold every channel completely."""
        offset, channels = 2, len(self.image.getbands())
        while _JPEG_SEGMENT.match(self.data, offset):
            offset += 2 + int.from_bytes(self.data[offset + 2 : offset + 4])
        scan_header = b"\xff\xda\x00" + bytes([6 + 2 * channels, channels])
        return "progressive" in self.image.info or not self.data.startswith(scan_header, offset)


@cache
def import_pillow(max_pixels: int = 0) -> Any:
    """Import Pillow, and raise its process-wide pixel limit to `max_pixels`."""
    from PIL import AvifImagePlugin, Image, TiffImagePlugin, WebPImagePlugin  # noqa: F401

    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    return Image


def open_files(contents: list[bytes | str], subject: str, options: Options) -> list[ImageFile]:
    """Open files, or their base64 as text or bytes. `subject` starts each error message."""
    budget.reserve_memory(
        len(contents) * OPEN_FILE_BYTES, f"{subject}, with {len(contents):,} images,"
    )

    def open_all() -> list[ImageFile]:
        files, pixel_count = [], 0
        for content in contents:
            check_deadline()
            files.append(_open_file(content, subject, options))
            if (pixel_count := pixel_count + prod(files[-1].size)) > options.max_pixels:
                raise _make_pixel_limit_error(f"{pixel_count:,}", options)
        return files

    is_slow = len(contents) > 16 or sum(map(len, contents)) > 1 << 20
    return threads.run_blocking(open_all) if is_slow else open_all()


def _open_file(content: bytes | str, subject: str, options: Options) -> ImageFile:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        data = json.loads(data).encode() if data[:8].lstrip().startswith(b'"') else data
        data = decode_base64(data) if _BASE64.match(data) else data
        data = _strip_png_metadata(data) if data.startswith(PNG_SIGNATURE) else data
        if data.startswith(b"RIFF"):
            _check_webp_size(data)
        image = import_pillow(options.max_pixels).open(io.BytesIO(data), formats=_FORMATS)
        bits, is_signed, is_readable = _read_bit_depth(image, data)
    except TooLarge:
        raise
    except import_pillow().DecompressionBombError:
        raise _make_pixel_limit_error("too many", options) from None
    except Exception:  # Pillow's readers raise many types
        raise BadRequest(f"{subject} got {_describe_unreadable_file(content, data)}") from None
    if max(image.size) > _MAX_SIDE:
        raise TooLarge(f"{subject} got {image.size} pixels; the limit for a side is {_MAX_SIDE:,}.")
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_SCANS:
        raise TooLarge(f"{subject} got a JPEG of over {_MAX_SCANS:,} scans. Save it again.")
    if image.mode == "F" or (is_signed and image.mode != "I") or (bits == 32 and not is_signed):
        dtype = "floats" if image.mode == "F" else f"{'' if is_signed else 'u'}int{bits}"
        raise BadRequest(f"{subject} got a TIFF of {dtype}. Send its values as application/x-npy.")
    budget.reserve_memory(
        len(image.info.get("exif", b"")) * _EXIF_EXPANSION, f"{subject}, with its EXIF,"
    )
    orientation = _read_orientation(image) if options.exif else 1
    size = image.size[::-1] if orientation >= 5 else image.size
    return ImageFile(image, data, size, orientation, bits, is_signed, bits > 8 and is_readable)


def _make_pixel_limit_error(pixel_count: str, options: Options) -> TooLarge:
    return TooLarge(
        f"The images have {pixel_count} pixels; the limit is {options.max_pixels:,}. Send smaller "
        "ones, or raise max_pixels in inference.py."
    )


def _check_webp_size(webp: bytes) -> None:
    """Parse the header, because libwebp allocates its canvases when the file is opened."""
    # By first chunk: the width's byte offset, its bit count, and the height's bit offset from it.
    fields = {b"VP8X": (24, 24, 24), b"VP8L": (21, 14, 14), b"VP8 ": (26, 14, 16)}
    offset, bits, shift = fields[webp[12:16]]
    packed = int.from_bytes(webp[offset : offset + 6], "little")
    width, height = ((packed >> n) % (1 << bits) + (webp[12:16] != b"VP8 ") for n in (0, shift))
    byte_count = width * height * _PEAK_BYTES_PER_PIXEL["WEBP"]
    budget.check_memory_limit(byte_count, f"Decoding {width}x{height} pixels of WEBP")


def _strip_png_metadata(png: bytes) -> bytes:
    """Keep the chunks that affect pixels. Pillow would decompress up to 64 MB of text a file."""
    output, offset = io.BytesIO(), len(PNG_SIGNATURE)
    output.write(PNG_SIGNATURE)
    while offset < len(png):
        end = offset + 12 + int.from_bytes(png[offset : offset + 4])
        if png[offset + 4 : offset + 8] in _PNG_PIXEL_CHUNKS:
            output.write(memoryview(png)[offset:end])
        offset = end
    return output.getvalue()


def _describe_unreadable_file(content: bytes | str, data: bytes) -> str:
    if _HEIC.match(data):
        return "a HEIC (HEIF) image, which the kit cannot decode. Convert it to JPEG."
    if data.startswith((b"\xff\xd8\xff", PNG_SIGNATURE)):
        return "a corrupt image, or a JPEG of more than 8 bits. Send a complete JPEG or PNG."
    hint = "Send raw values as application/x-npy."
    if data.startswith((b"II*\0", b"MM\0*")):
        return f"a TIFF that is corrupt or has an unsupported dtype or channel count. {hint}"
    formats = ", ".join(_FORMATS)
    return (
        f"{format_value(content[:40])}, which is neither a number nor an image ({formats}). {hint}"
    )


def _read_bit_depth(image: Any, data: bytes) -> tuple[int, bool, bool]:
    """Return the bits per channel, whether they are signed, and whether all can be decoded."""
    if image.format == "TIFF":
        tags, raw_mode = image.tag_v2, image.tile[0].args[0][:-1]
        is_interleaved = tags.get(_PLANAR_CONFIGURATION, 1) == 1
        is_rgb = is_interleaved and raw_mode in ("RGB;16", "RGBA;16", "RGBX;16")
        bits = max(8, *tags.get(_BITS_PER_SAMPLE, (1,)))
        return bits, 2 in tags.get(_SAMPLE_FORMAT, ()), is_rgb or image.mode.startswith("I")
    if image.format == "AVIF":  # the flags high_bitdepth and twelve_bit of the codec configuration
        flags = data[data.index(b"av1C") + 6]
        return (8 if not flags & 0x40 else 12 if flags & 0x20 else 10), False, False
    return (16 if image.format == "PNG" and ";16" in image.tile[0].args else 8), False, True


def _read_orientation(image: Any) -> int:
    # getexif() would decode a whole PNG to look for trailing EXIF. Pillow transposes a TIFF itself.
    if "exif" not in image.info or image.format == "TIFF":
        return 1
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except Exception:  # corrupt metadata does not affect the pixels
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
