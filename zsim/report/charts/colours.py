"""One colour for each thing, in every picture."""

from zsim.program.operations import Category

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW = "#56B4E9", "#CC79A7", "#F0E442"
# From Paul Tol's muted palette, for the operations that those do not cover.
INDIGO, WINE, OLIVE, _SAND = "#332288", "#882255", "#999933", "#DDCC77"
PAPER, INK, MUTED, GREY, FAINT = "#FFFFFF", "#1F2328", "#59636E", "#A8B0B9", "#E6E9ED"
_MIST, _SLATE, _PINE = "#CFD8E3", "#8C9BAE", "#004D38"

IN_THE_DARK = {
    PAPER: "#14181D",
    INK: "#E8ECF1",
    MUTED: "#A5AFBA",
    GREY: "#6B7580",
    FAINT: "#2B323A",
    BLUE: "#2386C4",
    INDIGO: "#9A8CF0",
    WINE: "#B5407B",
    _MIST: "#3C4654",
    _SLATE: "#66768B",
    _PINE: "#1B6E57",
}
"""These colours change on a dark page."""

VERDICTS = {"fits": BLUE, "tight": ORANGE, "unknown": GREY, "out-of-memory": VERMILION}
COMPUTING = {"forward": _MIST, "backward": _SLATE, "update": GREEN}
"""The passes are quiet, so that transfers stand out."""
RL_STEP = {"sync": WINE, "generate": _SAND, "other": GREY, "log_probs": SKY, "update": GREEN}
OPERATIONS = {
    "all_reduce": ORANGE,
    "reduce_scatter": BLUE,
    "all_gather": SKY,
    "broadcast": PURPLE,
    "reduce": YELLOW,
    "all_to_all": WINE,
    "send": INDIGO,
    "recv": _PINE,
    "shift": _SAND,
    "copy": OLIVE,
}
PASS_COLOURS = {"F": SKY, "B": BLUE, "I": INDIGO, "W": GREEN}
"""These are for a pipeline's chart, where nothing else competes with them."""
EXPOSED = VERMILION
CATEGORIES = {
    Category.MASTER: _PINE,
    Category.FIRST_MOMENT: GREEN,
    Category.SECOND_MOMENT: "#8FD5BF",
    Category.MOMENTUM: "#4DBB9D",
    Category.PARAMETER: BLUE,
    Category.GRADIENT: ORANGE,
    Category.COMMUNICATION: YELLOW,
    Category.ACTIVATION: SKY,
    Category.TEMPORARY: MUTED,
    Category.CHECKPOINT: PURPLE,
    Category.ENGINE: _SAND,
}
"""They stack in this order: what changes least is lowest."""
STEP_PARTS = {"compute": _SLATE, "exposed_communication": EXPOSED, "waiting": _MIST}
SERIES = (BLUE, ORANGE, GREEN, PURPLE, SKY, WINE, OLIVE, INDIGO)
"""These are for things that have no colour of their own."""


def text_on(colour: str) -> str:
    """Return black or white, whichever reads better on `colour`."""
    red, green, blue = (level / 255 for level in bytes.fromhex(colour[1:]))
    luminance = 0.2126 * red**2.2 + 0.7152 * green**2.2 + 0.0722 * blue**2.2
    return "black" if luminance > 0.18 else "white"
