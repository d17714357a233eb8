"""How visible a perturbation is: SSIM, LPIPS and L2."""

import torch
from torch import Tensor

from advfast.engine.frozen import freeze
from advfast.errors import InputError
from advfast.models.loading import load_timm
from advfast.ops.precision import ieee_fp32

MEASURES = ("ssim", "lpips", "l2")
LPIPS_BACKBONE = "vgg16.tv_in1k"
_PIXELS = 4 * 224**2  # measured at once: LPIPS holds about 2.5 kB for each
_LEAST_SIDE = 16  # which VGG halves four times


class Quality:
    def __init__(self, device: torch.device) -> None:
        # The public metric would fetch the same weights from another host than all our others.
        from torchmetrics.functional.image.lpips import _LPIPS

        features = load_timm(LPIPS_BACKBONE).module.get_submodule("features").state_dict()
        with torch.random.fork_rng([]):
            self.lpips = _LPIPS(net="vgg", pnet_rand=True)
        # Its layers are grouped in slices, but keep their numbers.
        wanted = self.lpips.net.state_dict()
        self.lpips.net.load_state_dict({key: features[key.partition(".")[2]] for key in wanted})
        # One by one, since the whole network makes a new type for each result.
        for name, layers in list(self.lpips.net.named_children()):
            self.lpips.net.add_module(name, freeze(layers))
        self.lpips.to(device)

    @torch.no_grad()
    @ieee_fp32()
    def __call__(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """(N, 3) `MEASURES` of images in [0, 1]."""
        if min(clean.shape[2:]) < _LEAST_SIDE:
            raise InputError(f"SSIM and LPIPS need images of at least {_LEAST_SIDE} px a side")
        most = max(_PIXELS // clean[0, 0].numel(), 1)
        return torch.cat(list(map(self._measure, adversarial.split(most), clean.split(most))))

    def _measure(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        from torchmetrics.functional.image import structural_similarity_index_measure

        _, local = structural_similarity_index_measure(
            adversarial, clean, data_range=1.0, return_full_image=True
        )
        # As Wang et al. define it: only where the 11×11 window lies within the image.
        ssim = local[:, :, 5:-5, 5:-5].mean((1, 2, 3))
        if clean.shape[1] == 3:
            lpips = self.lpips(adversarial, clean, normalize=True).flatten()
        else:  # the mean over the channels, each as a grey image
            pairs = zip(adversarial.split(1, 1), clean.split(1, 1), strict=True)
            greys = ([x.expand(-1, 3, -1, -1) for x in pair] for pair in pairs)
            lpips = torch.stack([self.lpips(*x, normalize=True).flatten() for x in greys]).mean(0)
        return torch.stack([ssim, lpips, (adversarial - clean).flatten(1).norm(dim=1)], dim=1)
