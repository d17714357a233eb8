import numpy as np
import pytest
import torch
from PIL import Image

from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import load_surrogate
from advfast.transfer import Classifier
from tests.toys import colour_classifier

CPU = torch.device("cpu")


@pytest.mark.parametrize("processor", ["vit", "bgr"])
def test_transformers_models_keep_their_own_preprocessing(tmp_path, processor):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.ViTConfig(
        image_size=32, intermediate_size=8, num_labels=3, initializer_range=0.3, **sizes
    )
    model, square = hf.ViTForImageClassification(config).eval(), {"height": 32, "width": 32}
    prepare = (
        hf.ViTImageProcessor(size=square, image_mean=[0.1, 0.5, 0.7], image_std=[0.2, 0.3, 0.9])
        if processor == "vit"
        else hf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=square)
    )
    for part in (model, prepare):
        part.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    expected = model(**prepare(Image.fromarray(pixels), return_tensors="pt")).logits
    images = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    bare = hf.AutoModelForImageClassification.from_pretrained(tmp_path)
    for source in (str(tmp_path), bare, torch.nn.DataParallel(bare)):
        ours = FrozenClassifier(source, CPU)(images)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)

    model.vit.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no weights for classifier"):
        FrozenClassifier(str(tmp_path), CPU)


def test_an_ensemble_is_the_mean_of_its_members():
    first, second = colour_classifier(1).module.eval(), colour_classifier(5).module.eval()
    members = [Classifier(first, 32, (0.1, 0.2, 0.3), (2, 2, 2)), Classifier(second, 32)]
    ensemble, images = load_surrogate(members, CPU, torch.float32), torch.rand(2, 3, 32, 32)
    normalised = (images - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 2
    expected = (first(normalised) + second(images)) / 2
    torch.testing.assert_close([ensemble(images), ensemble.logits(normalised)], [expected] * 2)


def test_a_bare_model_without_a_processor_must_state_its_preprocessing():
    hf = pytest.importorskip("transformers")
    model = hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[4], depths=[1])).eval()
    with pytest.raises(InputError, match="state its preprocessing"):
        FrozenClassifier(model, CPU)
    images, stated = torch.rand(2, 3, 32, 32), Classifier(model, 32, 0.5, 0.5)
    torch.testing.assert_close(FrozenClassifier(stated, CPU)(images), model(2 * images - 1).logits)
