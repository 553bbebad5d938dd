"""One colour for each thing, in every picture."""

from zsim.program.operations import Category

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, YELLOW = "#56B4E9", "#CC79A7", "#F0E442"
INK, MUTED, GREY, FAINT = "#1F2328", "#59636E", "#A8B0B9", "#E6E9ED"

VERDICTS = {"fits": BLUE, "tight": ORANGE, "unknown": GREY, "out-of-memory": VERMILION}
ROLES = {
    "forward": SKY,
    "backward": BLUE,
    "update": GREEN,
    "other compute": PURPLE,
    "transfer": ORANGE,
    "wait": GREY,
}
CATEGORIES = {
    Category.MASTER: "#004D38",
    Category.FIRST_MOMENT: GREEN,
    Category.SECOND_MOMENT: "#8FD5BF",
    Category.MOMENTUM: "#4DBB9D",
    Category.PARAMETER: BLUE,
    Category.GRADIENT: ORANGE,
    Category.COMMUNICATION: YELLOW,
    Category.ACTIVATION: SKY,
    Category.TEMPORARY: MUTED,
    Category.CHECKPOINT: PURPLE,
}
"""In the order of a stack: what changes least is lowest."""
STEP_PARTS = {"compute": BLUE, "exposed_communication": ORANGE, "waiting": GREY}
FRAMEWORKS = {
    "fsdp": BLUE,
    "deepspeed": ORANGE,
    "megatron": GREEN,
    "torch-zero": PURPLE,
    "ddp": SKY,
    "generic": MUTED,
}
