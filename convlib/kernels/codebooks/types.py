"""What tells the codebook types apart, and how hard the search works on each."""

from typing import NamedTuple


class Codebook(NamedTuple):
    """A value is `scale * (2 * factor + 1) * level`. A block of 256 values has one scale."""

    width: int
    """The values in a point, whose levels are one entry of the grid."""
    group: int
    """The values that share a factor."""
    top_factor: int
    parity: bool
    """Whether each 8 values must hold an even number of negative ones."""
    shift: float
    """What IQ1 adds to its levels or takes from them. The other types have no shift, and store signs instead."""
    span: int
    """The values that share the direction of the shift."""
    survey_trials: int
    factor_trials: int
    """At most 4."""
    floor: float
    """How many mean squares of its block are added to a value's own square, to weigh it. This is ggml's number."""
    plain_floor: float
    """Our own number, for a tensor without an importance matrix."""


# The first six fields are the format's. The last four are the search's, and a change to one changes the bytes.
CODEBOOKS = {
    "IQ3_S": Codebook(4, 32, 15, False, 0.0, 32, 5, 4, 2.0, 0.7),
    "IQ3_XXS": Codebook(4, 32, 15, True, 0.0, 32, 6, 4, 2.0, 0.5),
    "IQ2_S": Codebook(8, 16, 15, False, 0.0, 16, 4, 3, 2.0, 2.0),
    "IQ2_XS": Codebook(8, 16, 15, True, 0.0, 16, 6, 4, 1.0, 2.0),
    "IQ2_XXS": Codebook(8, 32, 15, True, 0.0, 32, 6, 4, 1.0, 2.0),
    "IQ1_M": Codebook(8, 16, 7, False, 0.125, 8, 8, 3, 2.0, 0.15),
    "IQ1_S": Codebook(8, 32, 7, False, 0.125, 32, 6, 2, 2.0, 0.5),
}
