"""Small models of many families. Each is a function that builds the module, and the shape of one sample."""

from functools import partial

from torch import nn

import tests.importing.zoo  # noqa: F401  It makes torchvision importable.


def of_torchvision(name, size=32, **settings):
    def make():
        from torchvision import models

        return (name(models) if callable(name) else partial(models.get_model, name))(
            num_classes=5, **settings
        )

    return make, (3, size, size)


def of_timm(name, size=32, **settings):
    def make():
        import timm

        return timm.create_model(name, num_classes=5, **settings)

    return make, (3, size, size)


def of_transformers(name, shape=(3, 32, 32), **settings):
    def make():
        import transformers

        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**settings))

    return make, shape


def small_vgg():
    from timm.models.vgg import VGG

    return VGG([8, "M", 8, "M", 16], num_classes=5, mlp_ratio=2**-8, drop_rate=0.5, norm_layer=nn.BatchNorm2d)


def small_alexnet():
    module = of_torchvision("alexnet")[0]()
    module.classifier = nn.Sequential(nn.Dropout(), nn.Linear(9216, 5))
    return module


def signals():
    convolutions = [
        nn.Conv1d(3, 8, 7, 2, 3),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.MaxPool1d(3, 2, 1),
        nn.Dropout1d(),
    ]
    convolutions += [nn.Conv1d(8, 8, 3, padding="same", dilation=2, groups=4), nn.ConvTranspose1d(8, 4, 4, 2)]
    return nn.Sequential(*convolutions, nn.AdaptiveMaxPool1d(2), nn.Flatten(), nn.Linear(8, 5))


ONE_EACH, DROPS = (1, 1, 1, 1), {"drop_path_rate": 0.1}
VIT = {"img_size": 32, "depth": 2, "embed_dim": 24, "num_heads": 2, **DROPS}
BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = BERT | {"image_size": 32, "patch_size": 8}
SWIN = {"patch_size": [2, 2], "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": [3, 3]}
MAXVIT = {"input_size": (32, 32), "stem_channels": 8, "partition_size": 2, "head_dim": 4}

FAMILIES = {
    "VGG": (small_vgg, (3, 32, 32)),
    "AlexNet": (small_alexnet, (3, 64, 64)),
    "SqueezeNet": of_torchvision("squeezenet1_1", 48),
    "GoogLeNet": of_torchvision("googlenet", 64, init_weights=False, transform_input=True),
    "Inception v3": of_torchvision("inception_v3", 75, init_weights=False, aux_logits=False),
    "RegNet": of_timm("regnety_002"),
    "MnasNet": of_torchvision("mnasnet0_5"),
    "Swin": of_torchvision(lambda m: m.SwinTransformer, 16, **SWIN),
    "Swin v2": of_torchvision(
        lambda m: partial(m.SwinTransformer, block=m.swin_transformer.SwinTransformerBlockV2), 16, **SWIN
    ),
    "MaxViT": of_torchvision(
        lambda m: m.MaxVit, block_channels=[8, 16], block_layers=[1, 1], stochastic_depth_prob=0.1, **MAXVIT
    ),
    "ViT of torchvision": of_torchvision(
        lambda m: partial(m.VisionTransformer, 32, 8, 2, 2, 16, 32), dropout=0.1, attention_dropout=0.1
    ),
    "DeepLabV3": of_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None, aux_loss=True),
    "LR-ASPP": of_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "Swin of timm": of_timm(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=12, depths=(2, 2)
    ),
    "Swin v2 of timm": of_timm(
        "swinv2_tiny_window8_256", img_size=32, window_size=4, embed_dim=12, depths=(2, 2)
    ),
    "MobileViT": of_timm("mobilevit_xxs", 64),
    "MobileViT v2": of_timm("mobilevitv2_050", 64),
    "DeiT": of_timm("deit_tiny_distilled_patch16_224", attn_drop_rate=0.1, **VIT),
    "BEiT": of_timm("beit_base_patch16_224", **VIT),
    "EVA": of_timm("eva02_tiny_patch14_224", 28, **VIT | {"img_size": 28}),
    "CaiT": of_timm("cait_xxs24_224", **VIT),
    "XCiT": of_timm("xcit_nano_12_p16_224", **VIT | {"embed_dim": 32}),
    "LeViT": of_timm("levit_128s", 64, img_size=64, depth=(1, 1, 1), **DROPS),
    "PoolFormer": of_timm("poolformer_s12", **DROPS),
    "Mixer": of_timm("mixer_s32_224", 64, img_size=64),
    "GhostNet": of_timm("ghostnet_050"),
    "ResNeSt": of_timm("resnest14d", channels=(16, 16, 32, 32)),
    "Res2Net": of_timm("res2net50_26w_4s", layers=(2, 1, 1, 1), channels=(16,) * 4),
    "SKNet": of_timm("skresnet18", layers=ONE_EACH, channels=(16,) * 4),
    "ECA-ResNet": of_timm("ecaresnet26t", 64, layers=ONE_EACH, channels=(16,) * 4),
    "ConvNeXt V2": of_timm("convnextv2_atto", depths=ONE_EACH, **DROPS),
    "tf_efficientnet": of_timm("tf_efficientnet_lite0", 35, **DROPS),
    "NFNet": of_timm("test_nfnet"),
    "BiT": of_timm("resnetv2_50x1_bit", channels=(128,) * 4),
    "PVT v2": of_timm("pvt_v2_b0", depths=ONE_EACH),
    "CoAtNet": of_timm("coatnet_pico_rw_224", 64, img_size=64),
    "EfficientViT": of_timm("efficientvit_b0", 64),
    "FastViT": of_timm("fastvit_t8", 64, layers=ONE_EACH),
    "EdgeNeXt": of_timm("edgenext_xx_small", 64),
    "CLIP": of_transformers("CLIPVisionModelWithProjection", attention_dropout=0.1, **PATCHES),
    "SigLIP": of_transformers("SiglipVisionModel", **PATCHES),
    "DINOv2": of_transformers("Dinov2Model", (3, 48, 40), **PATCHES, **DROPS),
    "DINOv3": of_transformers("DINOv3ViTModel", **PATCHES, **DROPS),
    "ViT of transformers": of_transformers("ViTForImageClassification", hidden_dropout_prob=0.1, **PATCHES),
    "BEiT of transformers": of_transformers("BeitModel", use_relative_position_bias=True, **PATCHES),
    "Swin of transformers": of_transformers(
        "SwinForImageClassification",
        image_size=32,
        embed_dim=8,
        depths=[2, 2],
        num_heads=[2, 2],
        window_size=4,
    ),
    "SegFormer": of_transformers("SegformerForSemanticSegmentation", depths=ONE_EACH, decoder_hidden_size=8),
    "ConvNeXt of transformers": of_transformers(
        "ConvNextModel", depths=ONE_EACH, hidden_sizes=[8] * 4, **DROPS
    ),
    "wav2vec 2.0": of_transformers(
        "Wav2Vec2Model",
        (800,),
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **BERT,
    ),
    "signals": (signals, (3, 40)),
}
