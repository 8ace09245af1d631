"""Converts an image file to one that every model service accepts."""

from __future__ import annotations

import io
import re
import warnings
from typing import BinaryIO

from saage.harness.tools.base import Output, ToolError
from saage.runs.messages import Image

_SIGNATURE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_LONGEST_SIDE = 1568  # services scale down what is larger, and some refuse over 2,000
_LARGEST_PNG = 500_000  # bytes; a larger one is likely to be a photograph
_MOST_PIXELS = 80_000_000


def is_image(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head))


def shown(file: BinaryIO, name: str) -> Output:
    """Always re-encodes it: that drops metadata, and not every server takes WebP or animation."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a large image, which is refused below
            source = Pillow.open(file, formats=_FORMATS)
        about = f"an image of {source.width}x{source.height} pixels"
        if source.width * source.height > _MOST_PIXELS:
            raise ToolError(f"{name} is {about}, too large to show; crop it or scale it down")
        picture = ImageOps.exif_transpose(source)
        if picture.mode == "I;16":  # `convert` would make nearly all of it white
            picture = picture.point(lambda level: level / 256)
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    except (OSError, ValueError, SyntaxError, EOFError, Pillow.DecompressionBombError):
        raise ToolError(f"{name} cannot be read as a PNG, JPEG, GIF or WebP image") from None
    if max(picture.size) > _LONGEST_SIDE:
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        about += f", scaled to {picture.width}x{picture.height}"
    picture.info.clear()
    picture.save(data := io.BytesIO(), kind := "png")
    if data.tell() > _LARGEST_PNG:
        flat = Pillow.alpha_composite(
            Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
        flat.convert("RGB").save(data := io.BytesIO(), kind := "jpeg", quality=85)
    image = Image(f"image/{kind}", data.getvalue(), picture.width * picture.height)
    return Output(f"[{name}: {about}. If you cannot see it, do not guess what it shows.]", (image,))
