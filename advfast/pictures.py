"""Pictures of what an attack does."""

import base64
import io
import textwrap
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from advfast.data.images import as_picture
from advfast.ops.quantise import host_bytes
from advfast.storage import write_whole


def png_base64(image: Tensor) -> str:
    """A PNG file of the first three channels of an image in [0, 1], or else of the first."""
    shown = host_bytes(image[: 3 if len(image) >= 3 else 1]).permute(1, 2, 0)
    as_picture(shown.numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def save_grid(
    path: Path, rows: Sequence[Sequence[tuple[Tensor | str, str]]], inches: float = 2.3
) -> None:
    """Rows of (3, H, W) images in [0, 1] or of texts, each with its caption."""
    from matplotlib.figure import Figure  # half a second, which most jobs need not pay

    shape = len(rows), len(rows[0])
    figure = Figure(figsize=(inches * shape[1], (inches + 0.3) * shape[0]), layout="constrained")
    cells = (cell for row in rows for cell in row)
    for axes, (image, caption) in zip(
        figure.subplots(*shape, squeeze=False).flat, cells, strict=True
    ):
        if isinstance(image, str):
            text = textwrap.fill(image, int(13 * inches), max_lines=int(5 * inches))
            axes.text(0.5, 0.97, text, fontsize=8, ha="center", va="top", parse_math=False)
        else:
            axes.imshow(image.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
        axes.set_title(caption, fontsize=9, parse_math=False)
        axes.set_axis_off()
    figure.savefig(content := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=100)
    write_whole(Path(path), content.getvalue())


def save_examples(
    path: Path, clean: Tensor, adversarial: Tensor, before: Sequence[str], after: Sequence[str]
) -> None:
    """A row for each image: clean, the perturbation stretched to be visible, and the result."""
    delta = adversarial - clean
    peak = max(delta.abs().max().item(), 1 / 255)
    middle = f"perturbation, ±{255 * peak:.0f}/255 stretched"
    rows = [
        [(x, f"clean: {old}"), (0.5 + change / (2 * peak), middle), (y, f"result: {new}")]
        for x, change, y, old, new in zip(clean, delta, adversarial, before, after, strict=True)
    ]
    save_grid(path, rows)
