"""LIBSVM files, by way of scikit-learn."""

import bisect
import io
import re
from typing import Any

import numpy as np

from curvoco.base import checks

MAX_ENTRIES = 10**9  # the rows are held densely

_FIRST_ROW = re.compile(r"^[ \t]*[^\s#]+[ \t]+[^\s#][^#\n]*", re.MULTILINE)  # of several tokens
_ROW = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(\s+(qid|\d+):[^\s:,;|]+)+\s*")


def is_libsvm(text: str) -> bool:
    """Whether the first row with features is a number followed only by `index:value` entries."""
    first = _FIRST_ROW.search(text)
    return first is not None and _ROW.fullmatch(first[0]) is not None


def read_libsvm(text: str, dim: int | None, zero_based: bool) -> tuple[np.ndarray, np.ndarray]:
    dim = None if dim is None else checks.whole("dim", dim, 1, checks.MAX_DIM)

    def parsed(text: str) -> Any:
        from sklearn.datasets import load_svmlight_file  # it takes a while to import

        file = io.BytesIO(text.encode())
        features, targets = load_svmlight_file(file, n_features=dim, zero_based=zero_based)
        if not (np.isfinite(features.data).all() and np.isfinite(targets).all()):
            raise ValueError("a value is not finite")
        return features, targets

    def mistake(text: str) -> str | None:
        try:
            parsed(text)
        except (ValueError, OverflowError) as error:
            return str(error)
        return None

    try:
        features, targets = parsed(text)
    except (ValueError, OverflowError):
        lines = text.split("\n")
        counts = range(1, len(lines) + 1)
        place = bisect.bisect(counts, False, key=lambda n: bool(mistake("\n".join(lines[:n]))))
        reason = mistake(lines[place]) or ""
        if "index 0" in reason:
            reason = "indices start at 1. If they start at 0 here, pass zero_based=True"
        elif "n_features" in reason:
            reason = f"it has more than dim = {dim} features"
        raise ValueError(f"line {place + 1}, {checks.shown(lines[place])}: {reason}") from None
    checks.whole("rows times features", features.shape[0] * features.shape[1], 1, MAX_ENTRIES)
    return features.toarray(), targets
