"""application/x-npz: arrays by name."""

import io
import struct
import zipfile
from collections.abc import Mapping

from isal import isal_zlib

from inference_kit.codecs import media, npy
from inference_kit.errors import BadRequest, KitError, NotAcceptable, TooLarge
from inference_kit.options import Options
from inference_kit.runtime import budget, memory
from inference_kit.runtime.scope import check_deadline
from inference_kit.tensors.dtypes import Array
from inference_kit.tensors.payload import Payload, ResponseLayout, Source, make_source

_MAX_REQUEST_ARRAYS = 10_000
_MAX_ZIP_BYTES, _MAX_ZIP_MEMBERS = 4_000_000_000, 65_000  # without zip64
_LARGE_BYTES, _CHUNK_BYTES = 1 << 20, 1 << 23
_DEFAULT_OPTIONS = Options()


def decode_npz(body: bytes, content_type: media.MediaType, options: Options) -> Source:
    arrays = read_arrays(body, options)  # numpy.savez names a positional argument arr_0
    return make_source(Payload(arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays))


def encode_npz(outputs: Mapping[str, Array], layout: ResponseLayout) -> bytes:
    return write_arrays(outputs)


def read_arrays(body: bytes, options: Options = _DEFAULT_OPTIONS) -> dict[str, Array]:
    if len(body) > _LARGE_BYTES:  # zipfile creates an object per member before they can be counted
        budget.reserve_memory(500 * body.count(b"PK\x01\x02"), "The npz's directory")
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            if len(members := archive.infolist()) > _MAX_REQUEST_ARRAYS:
                raise TooLarge(f"The npz has {len(members):,} arrays; max {_MAX_REQUEST_ARRAYS:,}.")
            byte_count = sum(member.file_size for member in members)
            options.check_bytes(byte_count, "The decompressed npz")
            budget.check_memory_limit(2 * byte_count, "The decompressed npz, with one copy,")
            budget.reserve_memory(byte_count, "The decompressed npz")
            if byte_count > _LARGE_BYTES:
                budget.mark_request_large()
            return budget.run_if_large(_read_members, archive, options)
    except KitError:
        raise
    except Exception as error:  # zipfile propagates zlib's and struct's errors too
        raise BadRequest(f"The body is not valid npz ({error}). Use numpy.savez.") from None


def _read_members(archive: zipfile.ZipFile, options: Options) -> dict[str, Array]:
    arrays = {}
    for member in archive.infolist():
        check_deadline()
        if (name := member.filename.removesuffix(".npy")) in arrays:
            raise ValueError(f"it has two arrays named {name!r}")
        # zipfile does not bound the output size of other compression methods.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name!r} is neither stored nor deflated")
        arrays[name] = npy.read_array(_read_member(archive, member), options)
    return arrays


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        if member.file_size <= _CHUNK_BYTES:
            return file.read(member.file_size)

        def fill_buffer(view: memoryview) -> None:  # in one call, zlib would hold the data twice
            for start in range(0, len(view), _CHUNK_BYTES):
                check_deadline()
                view[start : start + _CHUNK_BYTES] = file.read(min(_CHUNK_BYTES, len(view) - start))

        return memory.create_filled_bytes(member.file_size, fill_buffer)


def write_arrays(arrays: Mapping[str, Array]) -> bytes:
    """Write an uncompressed zip directly, which avoids zipfile's slower CRC and its copies."""
    chunks: list[bytes | memoryview] = []
    entries, offset = [], 0
    for name, array in arrays.items():
        header, data = npy.serialize_array(array)
        path, size = f"{name}.npy".encode(), len(header) + len(data)
        if offset + size > _MAX_ZIP_BYTES or len(arrays) > _MAX_ZIP_MEMBERS:
            raise NotAcceptable(f"The outputs exceed {media.NPZ}'s 4 GB or 65,000 arrays.")
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(header))
        # Version 2.0, UTF-8 names, stored, 1980-01-01 00:00, no extra field.
        member = struct.pack("<5H3I2H", 20, 0x800, 0, 0, 33, checksum, size, size, len(path), 0)
        chunks += [b"PK\x03\x04" + member + path + header, data]
        entries.append(b"PK\x01\x02\x14\0" + member + struct.pack("<10xI", offset) + path)
        offset += 4 + len(member) + len(path) + size
    directory, count = b"".join(entries), len(entries)
    end = struct.pack("<4s4x2H2I2x", b"PK\x05\x06", count, count, len(directory), offset)
    budget.reserve_memory(offset, "The response")
    return b"".join([*chunks, directory, end])
