"""`freeze` on many families of timm models, beside the faster of plain bf16 and its compiled form.

python bench/families.py --batches 1 8 32
"""

import argparse
import statistics

import timm
import torch

from advfast import bench, freeze
from advfast.bench.timing import alternate

TUNED = [
    "resnet50", "vit_small_patch16_224", "vit_base_patch16_224", "swin_tiny_patch4_window7_224",
    "convnext_tiny", "efficientnet_b0", "mobilenetv3_large_100",
]  # fmt: skip
# The engine was never profiled on these.
OTHERS = [
    "resnext50_32x4d", "regnety_016", "inception_v3", "mobilevit_s", "pvt_v2_b1", "mixer_s16_224",
]  # fmt: skip


def kept_megabytes(model, dtype):
    """What the backward pass keeps for each image. Weights are the same for one image and two."""

    def kept(images):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        x = torch.rand(images, 3, 224, 224, dtype=dtype, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        return sum(sizes.values())

    return (kept(2) - kept(1)) / 1e6


def memory(names):
    for name in names:
        model = timm.create_model(name).eval().requires_grad_(False)
        ours = kept_megabytes(freeze(model, dtype=torch.bfloat16), torch.float32)
        plain = kept_megabytes(model.bfloat16(), torch.bfloat16)
        print(f"{name:30} keeps {ours:5.1f} MB an image, and plain bf16 {plain:5.1f}", flush=True)


def speed(names, batch, contenders, gradient):
    ratios = []
    for name in names:
        case = bench.freeze("cpu", model=name, batch=batch, size=224, gradient=gradient)
        ours, *others = timings = alternate(case, contenders, seconds=0.5)
        ratios.append(min(x.seconds for x in others) / ours.seconds)
        times = ", ".join(f"{x.contender} {1e3 * x.seconds:.1f}" for x in timings)
        print(f"{name:30} batch {batch:2} {ratios[-1]:5.2f}x  ms: {times}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=TUNED + OTHERS)
    parser.add_argument("--batches", nargs="*", type=int, default=[8])
    parser.add_argument(
        "--contenders", nargs="+", default=["advfast", "bf16", "compile bf16"], help="ours first"
    )
    parser.add_argument("--forward", action="store_true", help="without the input gradient")
    parser.add_argument("--memory", action="store_true", help="also what the gradient keeps")
    options = parser.parse_args()
    for batch in options.batches:
        speed(options.models, batch, options.contenders, not options.forward)
    if options.memory:
        memory(options.models)
