"""Resizes images as the model's processor does, expands their tokens, and writes PNG files."""

import hashlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from .atomic import atomic_path, is_stream
from .bit_depth import in_eight_bits
from .messages import ImageRef
from .model import Model
from .options import MAX_PIXELS
from .report import excerpt, refuse

# qwen_vl_utils' default limits for the tokens of an image.
QWEN_TOKEN_LIMITS = (4, 16384)


@dataclass
class ResizedImage:
    image: Image.Image
    tokens: int
    name: str  # of its file: a hash of the pixels, so that no other image is overwritten


def open_oriented(source: Path | bytes, name: str) -> Image.Image:
    try:
        # Above twice the size at which it warns, Pillow refuses.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                tags = dict(getattr(file, "tag_v2", {}))
                image = ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        refuse(f"{name} is in no format that Pillow reads")
    except Exception as error:  # each of Pillow's formats has its own types
        refuse(f"cannot read {name}: {error}")
    return in_eight_bits(image, tags)


class ImageStore:
    """The images of one input file, for a model that has a vision tower."""

    def __init__(
        self,
        model: Model,
        beside: Path,
        rows: Path,
        max_pixels: int | None,
        on_read: Callable[[Path], None],
    ) -> None:
        """Paths in the input start from the folder `beside`, and `rows` is the output.

        `on_read` gets the path of each image file that is opened, perhaps in a worker process.
        """
        from transformers import Qwen2VLImageProcessorPil  # takes seconds

        config = model.config()
        self.token: int = config.get("image_token_id", 151655)
        self.video_token: int = config.get("video_token_id", 151656)
        self.beside, self.rows, self.on_read = beside, rows, on_read
        folder = model.holder("preprocessor_config.json", "processor_config.json")
        self.processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder)
        if max_pixels:
            self.processor.do_resize = True
        self.side: int = self.processor.patch_size * self.processor.merge_size
        size: Any = self.processor.size
        size.longest_edge = min(max_pixels or size.longest_edge, MAX_PIXELS)
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
        self.open = lru_cache(maxsize=8)(self.resized)  # a record's rows share their images

    def requested_size(self, image: Image.Image, sizes: dict[str, int]) -> tuple[int, int]:
        """The width and height that qwen_vl_utils gives an image before the processor sees it."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        least, most = (tokens * self.side**2 for tokens in QWEN_TOKEN_LIMITS)
        if "resized_height" in sizes:
            height, width = sizes["resized_height"], sizes["resized_width"]
        else:
            width, height = image.size
            least = min(sizes.get("min_pixels", least), MAX_PIXELS)
            most = sizes.get("max_pixels", most)
        height, width = smart_resize(height, width, self.side, least, most)
        return width, height

    def resized(self, reference: ImageRef) -> ResizedImage:
        source, how = reference.source, self.processor
        name = "an embedded image" if isinstance(source, bytes) else f"the image {excerpt(source)}"
        image = open_oriented(source if isinstance(source, bytes) else self.beside / source, name)
        if not isinstance(source, bytes):
            self.on_read(self.beside / source)
        name += f" of {image.width} x {image.height} pixels"
        try:
            pixels = how.process_image(image, do_convert_rgb=True)
            if reference.sizes:
                size = self.requested_size(image, dict(reference.sizes))
                pixels = how.process_image(Image.fromarray(pixels.transpose(1, 2, 0)).resize(size))
            if how.do_resize:
                pixels = how.resize(pixels, size=how.size, resample=how.resample, factor=self.side)
        except ValueError as error:
            refuse(f"{name} cannot be resized: {error}")
        image = Image.fromarray(pixels.transpose(1, 2, 0))
        is_even = image.width % self.side == image.height % self.side == 0
        if not how.do_resize and (not is_even or image.width * image.height > MAX_PIXELS):
            refuse(
                f'the model\'s "do_resize" is false, so {name} needs sides that are multiples of'
                f" {self.side}, and at most {MAX_PIXELS} pixels; --max-pixels resizes images"
            )
        digest = hashlib.sha256(str(image.size).encode() + image.tobytes()).hexdigest()
        return ResizedImage(image, image.width * image.height // self.side**2, f"{digest[:24]}.png")

    def counts(self, ids: list[int], images: list[ResizedImage]) -> list[int]:
        """The repeat count of each id: 1, or for an image token the image's merged patches."""
        if self.video_token in ids:
            refuse("the text spells the video token, and video is not read; see --special-as-text")
        if (found := ids.count(self.token)) != len(images):
            cause = (
                "the text may spell that token; see --special-as-text"
                if found > len(images)
                else "the chat template leaves images out; see --chat-template"
            )
            refuse(f"there are {len(images)} images, but {found} image tokens: {cause}")
        rest = iter(images)
        return [next(rest).tokens if token == self.token else 1 for token in ids]

    def fit(self, ids: list[int], images: list[ResizedImage], length: int) -> tuple[int, int]:
        """How many of the expanded ids, and of the images, fit whole into `length` tokens."""
        end = 0
        for count, resized in enumerate(images):
            start = ids.index(self.token, end)
            end = start + resized.tokens
            if end > length:
                return min(start, length), count
        return length, len(images)

    def write(self, resized: ResizedImage) -> str:
        """Returns the file's path from the folder of the rows."""
        if is_stream(self.rows):
            refuse(f"images are written beside the rows, so {self.rows} must be a file")
        path = Path(f"{self.rows.stem}.images", resized.name)
        (self.rows.parent / path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(self.rows.parent / path) as temporary:
            resized.image.save(temporary, "PNG", compress_level=1)
        return path.as_posix()
