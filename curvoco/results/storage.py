"""Results as NetCDF files, which plain xarray reads and which hold no code."""

import os
from pathlib import Path

import xarray as xr

from curvoco.base.version import RESULT_FORMAT
from curvoco.results.checkpoint import load_checkpoint
from curvoco.results.layout import check_result
from curvoco.results.netcdf import read_netcdf, write_netcdf


def save(result: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write a result with a checksum.

    An existing file is replaced atomically and keeps its permissions. A `path` that is read-only
    or not a regular file raises `ValueError`.
    """
    check_result(result)
    write_netcdf(result.assign_attrs(format=RESULT_FORMAT), path)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a result, or the finished part of a checkpoint, from this or any earlier release.

    A file that does not match its checksum raises `ValueError`.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return load_checkpoint(path)
    result = read_netcdf(path)
    if "format" not in result.attrs or "regret" not in result:
        raise ValueError(f"{path} is a NetCDF file, but not a curvoco result")
    if result.attrs["format"] != RESULT_FORMAT:
        raise ValueError(
            f"{path} has format {result.attrs['format']}, and this release reads up to "
            f"{RESULT_FORMAT}. Upgrade curvoco"
        )
    return result
