"""The reasons for which a cell has no wind, as the bits of a CF flag variable."""

from enum import IntFlag

import numpy as np

FLAG_VARIABLE = "screening_flag"
FLAG_DTYPE = np.int16


class ScreeningFlag(IntFlag):
    """The bits of `screening_flag`. Results store these values, so they must not change."""

    NO_DATA = 1
    LAND = 2
    UNUSABLE_SIGMA0 = 4
    UNACCEPTABLE_KP = 8
    PRODUCT_ICE = 16
    PRODUCT_VARIATIONAL_QC = 32
    PRODUCT_KNMI_QC = 64
    PRODUCT_MONITORING = 128
    ICE = 256
    RAIN = 512


def build_flag_attributes() -> dict[str, object]:
    """Return the CF attributes of `screening_flag`."""
    return {
        "long_name": "reasons for which the cell is screened",
        "flag_masks": np.array(list(ScreeningFlag), FLAG_DTYPE),
        "flag_meanings": " ".join(name.lower() for name in ScreeningFlag.__members__),
    }


def format_flag_counts(flags: np.ndarray) -> str:
    """Return the number of cells with each flag, as in "land: 12, ice: 276"."""
    return ", ".join(
        f"{name.lower()}: {count}"
        for name, flag in ScreeningFlag.__members__.items()
        if (count := np.count_nonzero(flags & flag))
    )
