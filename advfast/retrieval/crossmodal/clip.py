"""A CLIP-like model from the transformers library, as a pair of encoders."""

import copy
from typing import Any

from torch import Tensor, nn

from advfast.models.hugging_face import load_whole, read_processor
from advfast.retrieval.crossmodal.encoders import Encoders


class _Tower(nn.Module):
    def __init__(self, model: Any, other: str) -> None:
        super().__init__()
        self.model = copy.deepcopy(model, {id(getattr(model, other, None)): None})


class _Images(_Tower):
    def __init__(self, model: Any, bgr: bool) -> None:
        super().__init__(model, "text_model")
        self.bgr = bgr

    def forward(self, x: Tensor) -> Tensor:
        return _pooled(self.model.get_image_features(pixel_values=x.flip(1) if self.bgr else x))


class _Texts(_Tower):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, "vision_model")
        most = getattr(model.config.text_config, "max_position_embeddings", 512)
        # SigLIP pools its last position, and so was trained on texts of one length.
        padding = "max_length" if "siglip" in model.config.model_type else "longest"
        self.tokenizer = tokenizer
        self.options = {"padding": padding, "max_length": min(most, tokenizer.model_max_length)}

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, truncation=True, return_tensors="pt", **self.options)
        wanted = {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}
        device = next(self.parameters()).device
        return _pooled(self.model.get_text_features(**{k: v.to(device) for k, v in wanted.items()}))


def _pooled(features: Any) -> Tensor:
    """transformers 5 wraps what version 4 returned."""
    return features if isinstance(features, Tensor) else features.pooler_output


def load_clip(name: str) -> Encoders:
    from transformers import AutoModel, AutoTokenizer

    model = load_whole(AutoModel, name)
    if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
        raise ValueError(f"{type(model).__name__} does not embed both images and texts")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):  # as it is made where its files are missing
        raise ValueError("its tokenizer has no vocabulary")
    size, mean, std, bgr = read_processor(name)
    return Encoders(
        _Images(model, bgr), _Texts(model, tokenizer), size, mean, std, name,
        outputs="embeddings", text_input="strings",
    )  # fmt: skip
