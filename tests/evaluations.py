"""Evaluations with chosen outcomes."""

from advfast.transfer.evaluation.results import Evaluation, Rate, VictimResult


def made_up(outcomes, **changes):
    """A row of booleans, or of "1", "0" and "-", for each victim. The first is white-box."""
    victims = []
    for index, row in enumerate(outcomes):
        text = row if isinstance(row, str) else "".join(str(int(hit)) for hit in row)
        asr = Rate(text.count("1"), len(text) - text.count("-"))
        victims.append(VictimResult(f"v{index}", index == 0, Rate(1, 2), asr, Rate(1, 4), text))
    fields = {
        "run": "run", "method": "cbla", "recipe": "fast", "surrogate": "v0", "target": 0,
        "target_name": "tench", "eps": 16 / 255, "victims": victims, "seed": 0,
        "training_set": "photos", "length": (1, "steps"), "data": "held-out", "images": "digest",
        "precision": "fp32", "defence": "none", "adapted": False, "quality": None,
        "seconds_per_image": 0.01, "example": None,
    }  # fmt: skip
    return Evaluation(**fields | changes)
