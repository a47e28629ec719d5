"""The mean of a seed's summed departures, given the hidden parameter that fixes its clean mean.

Where that parameter is continuous no two seeds share it, and a comparator fitted to one seed would
profit from that seed's noise. So the departures are regressed on the parameter: linearly within the
cells of a k-d tree, whose depth is chosen by cross-validation.
"""

import numpy as np

_MAX_DIMENSION = 3  # of the parameter. In more, a seed has no near neighbours
_EXPLAINED_VARIANCE = 0.99
_MIN_CELL_SIZE, _MAX_DEPTH = 16, 8


def extract_parameters(clean: np.ndarray, linear: bool) -> np.ndarray | None:
    """Each seed's principal components of `clean`, or None if they cannot be regressed on.

    A row of `clean` is a best point and then the mean gradient there, which fixes a `linear` loss.
    """
    if len(clean) < _MIN_CELL_SIZE or not np.isfinite(clean).all():
        return None
    parts = np.split(clean - clean.mean(axis=0, dtype=float), 2, axis=1)[int(linear) :]
    scaled = np.hstack([part / (np.linalg.norm(part) or 1) for part in parts])
    components, sizes, _ = np.linalg.svd(scaled, full_matrices=False)
    explained = np.cumsum(sizes**2)
    dimension = 1 + int(np.searchsorted(explained, _EXPLAINED_VARIANCE * explained[-1]))
    return components[:, :dimension] * sizes[:dimension] if dimension <= _MAX_DIMENSION else None


def regress_departures(parameters: np.ndarray, departures: np.ndarray) -> np.ndarray:
    """Each seed's fitted `departures`: from all seeds, from the odd ones, and from the even ones.

    `departures` is `[seed, coordinate, stop]`, and the answer has an axis of 3 before those.
    """
    even = np.arange(len(parameters)) % 2 == 0
    levels = [[np.arange(len(parameters))]]
    while len(levels) <= _MAX_DEPTH and len(levels[-1][0]) >= 2 * _MIN_CELL_SIZE:
        levels.append([half for cell in levels[-1] for half in _split_cell(parameters, cell)])

    def compute_validation_error(cells: list[np.ndarray]) -> float:
        last = departures[..., -1]
        for_even, for_odd = (_fit_cells(parameters, last, cells, mask) for mask in (~even, even))
        return float(np.square(np.where(even[:, None], for_even, for_odd) - last).sum())

    cells = min(levels, key=compute_validation_error)
    return np.stack(
        [_fit_cells(parameters, departures, cells, m) for m in (even | True, ~even, even)]
    )


def _split_cell(parameters: np.ndarray, cell: np.ndarray) -> list[np.ndarray]:
    points = parameters[cell]
    return np.array_split(cell[np.argsort(points[:, points.var(axis=0).argmax()])], 2)


def _fit_cells(
    parameters: np.ndarray, targets: np.ndarray, cells: list[np.ndarray], is_training: np.ndarray
) -> np.ndarray:
    fitted = np.empty(targets.shape)
    for cell in cells:
        design = np.column_stack([np.ones(len(cell)), parameters[cell] - parameters[cell].mean(0)])
        inverse = np.linalg.pinv(design[is_training[cell]])
        fitted[cell] = np.tensordot(
            design, np.tensordot(inverse, targets[cell[is_training[cell]]], 1), 1
        )
    return fitted
