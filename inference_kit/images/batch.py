"""Loads an input's images: reserves the memory first, and runs slow work off the event loop."""

from dataclasses import replace
from itertools import starmap
from math import prod
from typing import Any

import numpy as np

from inference_kit.errors import BadRequest
from inference_kit.images.files import OPEN_FILE_BYTES, ImageFile, import_pillow
from inference_kit.images.loading import ImageLoader
from inference_kit.images.placement import Picture, Placement, compute_placement
from inference_kit.images.scaling import normalize_pixels
from inference_kit.runtime import budget, threads
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.ndarrays import make_object_array

_MAX_INLINE_BYTES = 16 << 20  # less work takes a few milliseconds, so a thread would only add time
_MAX_PARALLEL_BYTES = 256 << 20  # images that need more together are decoded one at a time

type LoadedImages = tuple[Array, list[Picture]]


def load_separately(images: list[ImageFile] | Array, loader: ImageLoader) -> LoadedImages:
    """Return an object array that holds a separate batch for each image."""
    budget.reserve_memory(
        len(images) * OPEN_FILE_BYTES, f"{loader.subject}, with {len(images):,} images,"
    )
    loads = (load_batch(images[index : index + 1], loader) for index in range(len(images)))
    batches = _run_task(len(images) > 1, list, loads)
    return make_object_array([batch for batch, _ in batches]), [
        picture for _, (picture,) in batches
    ]


def load_batch(images: list[ImageFile] | Array, loader: ImageLoader) -> LoadedImages:
    load: Any = _load_array if isinstance(images, np.ndarray) else _load_files
    batch, pictures = load(images, loader)
    if loader.dtype.kind == "f":
        is_slow = batch.nbytes > _MAX_INLINE_BYTES
        _run_task(is_slow, normalize_pixels, batch, loader.options, loader.subject)
    return loader.layout.convert_from_nhwc(batch), pictures


def _load_array(images: Array, loader: ImageLoader) -> LoadedImages:
    (count, height, width, channels), layout = images.shape, loader.layout
    options, is_uint8 = loader.options, loader.dtype == np.uint8
    if is_uint8 and (layout.height, layout.width) in ((height, width), (height, -1), (-1, width)):
        # A hook may return the pixels that it received, which must not be cropped again.
        options = replace(options, resize_to=None, resize="stretch")
    placement = compute_placement((width, height), layout, options)
    pictures = [placement.picture] * count
    is_same_size = placement.original == placement.resized == placement.canvas
    is_unchanged = is_same_size and channels == layout.channels
    if is_unchanged and is_uint8:
        return images, pictures
    batch = _allocate_batch(count, placement, loader)
    if is_unchanged:
        _run_task(batch.nbytes > _MAX_INLINE_BYTES, np.copyto, batch, images)
        return batch, pictures

    def load_rows() -> None:
        for pixels, row in zip(images, batch, strict=True):
            image = import_pillow().fromarray(pixels[..., 0] if channels == 1 else pixels)
            loader.load_image(ImageFile(image, b"", image.size), placement, row)

    peak_bytes = loader.estimate_peak_bytes(placement)
    with budget.borrow_memory(peak_bytes + count * OPEN_FILE_BYTES, f"Resizing {count:,} image(s)"):
        _run_task(count > 16 or count * peak_bytes > _MAX_INLINE_BYTES, load_rows)
    return batch, pictures


def _load_files(files: list[ImageFile], loader: ImageLoader) -> LoadedImages:
    placements = [compute_placement(file.size, loader.layout, loader.options) for file in files]
    if len(sizes := dict.fromkeys("{}x{}".format(*p.canvas) for p in placements)) > 1:
        raise BadRequest(
            f"{loader.subject} has no fixed size and got images of {' and '.join([*sizes][:2])} "
            "pixels. Send images of one size, or set image_size in inference.py."
        )
    batch = _allocate_batch(len(files), placements[0], loader)
    peaks = list(map(loader.estimate_peak_bytes, placements, files))
    parallel_bytes = sum(sorted(peaks)[-threads.CORE_COUNT :])
    is_parallel = min(len(files), threads.CORE_COUNT) > 1 and parallel_bytes <= _MAX_PARALLEL_BYTES
    is_slow = sum(peaks) > _MAX_INLINE_BYTES or any(file.may_be_slow for file in files)
    jobs, largest = list(zip(files, placements, batch, strict=True)), files[peaks.index(max(peaks))]
    description = f"Decoding {largest.size[0]}x{largest.size[1]} pixels of {largest.image.format}"
    with budget.borrow_memory(parallel_bytes if is_parallel else max(peaks), description):
        if is_parallel:
            threads.map_on_cores(lambda job: loader.load_image(*job), jobs)
        else:
            _run_task(is_slow, list, starmap(loader.load_image, jobs))
    return batch, [placement.picture for placement in placements]


def _allocate_batch(count: int, placement: Placement, loader: ImageLoader) -> Array:
    shape = [count, *placement.canvas[::-1], loader.layout.channels]
    byte_count = prod(shape) * loader.dtype.itemsize
    description = f"{loader.subject}, as pixels of shape {shape},"
    loader.options.check_bytes(byte_count, description)
    if not loader.for_hook:  # fail before decoding a tensor that is too large to send to the model
        budget.check_memory_limit(byte_count * (1 + budget.INPUT_COPIES), description)
    budget.reserve_memory(byte_count, description)
    return np.empty(shape, loader.dtype)


def _run_task(is_slow: bool, function: Any, *args: Any) -> Any:
    return threads.run_blocking(function, *args) if is_slow else function(*args)
