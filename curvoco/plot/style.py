"""What all the pictures share."""

import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt

# The palette of Okabe and Ito, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def distinct_looks(count: int) -> list[dict[str, Any]]:
    looks = itertools.cycle(itertools.product(_DASHES, COLOURS))
    return [{"linestyle": dash, "color": colour} for dash, colour in itertools.islice(looks, count)]


def add_legend(owner: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """Give a panel or a figure a legend that shows users' names as they typed them."""
    legend = owner.legend(handles, names, fontsize="small", **options)
    plt.setp(legend.get_texts(), **AS_TEXT)
