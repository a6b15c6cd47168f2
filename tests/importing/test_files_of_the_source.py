"""Arrays and models open as their own libraries have saved them."""

import numpy as np
import pytest
from PIL import Image

import tests.importing.zoo  # noqa: F401  It makes torchvision importable.
from veles_lite import import_model, load_model


def test_a_file_of_tensors_may_have_the_channels_first(tmp_path, rng):
    import torch

    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, (4, 5)), torch.nn.Flatten())
    np.save(path := tmp_path / "x.npy", x := rng.normal(size=(2, 3, 4, 5)).astype(np.float32))
    answers = load_model(import_model(module, x), device="numpy").predict(path)
    np.testing.assert_allclose(answers, module(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.full
def test_a_model_of_timm_that_transformers_has_saved(tmp_path, rng):
    import transformers

    images = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.2, 0.3, 0.4], "std": [0.3] * 3}
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", id2label={0: "x", 1: "y"}, pretrained_cfg=images
    )
    (module := transformers.TimmWrapperForImageClassification(config).eval()).save_pretrained(tmp_path)
    image = Image.fromarray(rng.integers(0, 256, (41, 50, 3), np.uint8))
    expected = module(**transformers.AutoImageProcessor.from_pretrained(tmp_path)([image])).logits.softmax(1)
    model = load_model(tmp_path, device="numpy")
    assert model.class_names == ["x", "y"]
    np.testing.assert_allclose(model.predict(image), expected.detach(), atol=1e-5)
