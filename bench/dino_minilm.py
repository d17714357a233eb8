"""DINOv2-small and MiniLM with linear heads trained on Pascal Sentences: a model of embeddings.

Name it as bench/dino_minilm.py:model, with ADVFAST_DATA set.
"""

import os

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

from advfast.data.pairs import load_pairs
from advfast.retrieval.crossmodal import Encoders, Target

SIZE, WIDTH = 112, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, pixels):
        return self.backbone(pixels).pooler_output


class Texts(nn.Module):
    def __init__(self, name="sentence-transformers/all-MiniLM-L6-v2"):
        super().__init__()
        self.backbone, self.tokenizer = (
            x.from_pretrained(name) for x in (AutoModel, AutoTokenizer)
        )

    def forward(self, texts):
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        tokens = tokens.to(self.backbone.device)
        mask = tokens["attention_mask"][..., None]
        return (self.backbone(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


def model():
    pairs = load_pairs(f"{os.environ['ADVFAST_DATA']}/pascal-sentences")
    towers = Images(), Texts()
    bare = Target(Encoders(*towers, SIZE, MEAN, STD, outputs="embeddings"), pairs, device="cpu")
    features = [bare.encode(modality, pairs.train) for modality in ("image", "text")]
    labels = bare.labels(pairs.train).float()
    similar = F.normalize(labels @ labels.T, p=1)

    torch.manual_seed(0)
    heads = nn.ModuleList(
        nn.Sequential(nn.BatchNorm1d(384), nn.Dropout(), nn.Linear(384, WIDTH)) for _ in towers
    )
    optimizer = torch.optim.AdamW(heads.parameters(), 2e-3)
    for _ in range(100):
        images, texts = (F.normalize(head(x)) for head, x in zip(heads, features, strict=True))
        logits = 10 * images @ texts.T
        optimizer.zero_grad()
        (F.cross_entropy(logits, similar) + F.cross_entropy(logits.T, similar)).backward()
        optimizer.step()
    encoders = map(nn.Sequential, towers, heads)
    return Encoders(*encoders, SIZE, MEAN, STD, "DINOv2-small and MiniLM", outputs="embeddings")
