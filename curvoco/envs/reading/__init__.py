"""Data files. What cannot be read for certain is refused, with its place."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from curvoco.base import checks
from curvoco.envs.reading.delimited import read_csv
from curvoco.envs.reading.libsvm import is_libsvm, read_libsvm

MAX_FILE_BYTES = 2**30


def read_table(
    path: str | os.PathLike[str], csv: dict[str, Any], libsvm: dict[str, Any], two_class: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The features and the targets, given the options of each format."""
    text = checks.text_of(Path(path).expanduser(), MAX_FILE_BYTES)
    kind, other_options = ("LIBSVM", csv) if is_libsvm(text) else ("CSV", libsvm)
    for name, value in other_options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} does not apply to a {kind} file")
    return read_csv(text, two_class, **csv) if kind == "CSV" else read_libsvm(text, **libsvm)
