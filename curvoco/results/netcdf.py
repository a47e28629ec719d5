"""NetCDF files with a checksum of all their bytes.

The checksum is in a trailer after the HDF5 data, so it is verified before HDF5 parses anything.
Other readers ignore the trailer, and other writers drop it, also when they edit a file in place.
The trailer is a signature, a manifest padded with spaces, and the SHA-256 of all bytes before it.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO

import xarray as xr

from curvoco.base.signals import defer_signals
from curvoco.results.files import replacing

_SIGNATURE = b"\ncurvoco-sha256\n"
_TRAILER_BYTES, _DIGEST_BYTES, _CHUNK_BYTES = 256, 32, 2**22
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_ADDRESS_OFFSETS = {0: 40, 1: 44, 2: 28, 3: 28}  # in an HDF5 superblock, by its version
# NetCDF lists coordinates in an attribute that is split at whitespace. This one is JSON.
_SPACED_COORDINATES = "coordinates_with_spaces"


def write_netcdf(dataset: xr.Dataset, path: str | os.PathLike[str], manifest: str = "") -> None:
    """Replace `path` atomically. `manifest` is short ASCII text that readers ignore."""
    if spaced := [name for name in _list_auxiliary_coordinates(dataset) if name.split() != [name]]:
        dataset = dataset.reset_coords(spaced).assign_attrs(
            {_SPACED_COORDINATES: json.dumps(spaced)}
        )
    with replacing(path) as draft:
        # In memory, because HDF5 crashes on a full disk. h5py's finalizers swallow an interrupt.
        with defer_signals():
            content = dataset.to_netcdf(engine="h5netcdf")
        trailer = (_SIGNATURE + manifest.encode("ascii")).ljust(_TRAILER_BYTES - _DIGEST_BYTES)
        checksum = hashlib.sha256(content)
        checksum.update(trailer)
        with draft.open("wb") as file:
            file.writelines([content, trailer, checksum.digest()])


def read_netcdf(path: Path) -> xr.Dataset:
    """Load a dataset, after verifying its checksum if it has one."""
    with path.open("rb") as file:
        if _has_trailer(file) and not _matches_checksum(file):
            raise ValueError(f"{path} is damaged: its content does not match its checksum")
        file.seek(0)
        try:
            with defer_signals():
                dataset = xr.load_dataset(file, engine="h5netcdf")
            spaced = json.loads(dataset.attrs.pop(_SPACED_COORDINATES, "[]"))
            return dataset.set_coords([name for name in spaced if name in dataset])
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise ValueError(f"{path} is not a NetCDF result, or is damaged ({error})") from None


def _list_auxiliary_coordinates(dataset: xr.Dataset) -> list[str]:
    return [str(name) for name in dataset.coords if name not in dataset.dims]


def _has_trailer(file: BinaryIO) -> bool:
    """Whether the signature or the HDF5 end address shows a trailer. Either may be damaged."""
    superblock, size = file.read(64), file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TRAILER_BYTES))
    if file.read(len(_SIGNATURE)) == _SIGNATURE:
        return True
    if len(superblock) < 64 or not superblock.startswith(_HDF5_SIGNATURE):
        return False
    offset = _END_ADDRESS_OFFSETS.get(superblock[8], 0)
    end_address = min(size, int.from_bytes(superblock[offset : offset + 8], "little"))
    file.seek(end_address)
    return 0 < size - end_address <= _TRAILER_BYTES or file.read(len(_SIGNATURE)) == _SIGNATURE


def _matches_checksum(file: BinaryIO) -> bool:
    checksum, content_bytes = hashlib.sha256(), file.seek(0, os.SEEK_END) - _DIGEST_BYTES
    file.seek(0)
    for start in range(0, content_bytes, _CHUNK_BYTES):
        checksum.update(file.read(min(_CHUNK_BYTES, content_bytes - start)))
    return file.read() == checksum.digest()
