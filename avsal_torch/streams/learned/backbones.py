"""Pretrained image backbones that return feature maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models import mobilenet_v3_large
from torchvision.ops import Conv2dNormActivation

from avsal_torch.utils.hub import HubModel

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_STRIDE_8_END, _STRIDE_16_END = 7, 13  # the number of MobileNet blocks up to each stride
_DINO_MIDDLE_DEPTH = 8  # the number of blocks before the intermediate features


class MobileNet(nn.Module):
    """MobileNetV3-Large up to its first block at stride 32. Its weights are stored with the model.

    It maps normalized images (N, 3, H, W), with H and W multiples of 32, to features (N, 432, H/16, W/16).
    The weights are timm's, loaded into torchvision's layers because importing timm would slow every command's startup.
    """

    size_divisor = 32
    out_channels = 4 * 40 + 112 + 160
    hub_model = HubModel(
        "mobilenetv3_large_100.ra_in1k",
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
    )

    def __init__(self) -> None:
        super().__init__()
        self.layers = _fold_batch_norms(_create_zeroed_layers())

    def forward(self, images: Tensor) -> Tensor:
        fine = self.layers[:_STRIDE_8_END](images.contiguous(memory_format=torch.channels_last))
        middle = self.layers[_STRIDE_8_END:_STRIDE_16_END](fine)
        coarse = F.interpolate(self.layers[_STRIDE_16_END](middle), scale_factor=2, mode="bilinear")
        return torch.cat([F.pixel_unshuffle(fine, 2), middle, coarse], 1)

    def load_pretrained_weights(self) -> None:
        """Load the ImageNet weights from the model hub, rounded to float16 so that they can be stored compactly."""
        layers, pretrained = _create_zeroed_layers(), self.hub_model.load()
        # torchvision and timm build the same layers in the same order.
        for target, source in zip(layers.state_dict().values(), pretrained.state_dict().values(), strict=False):
            target.copy_(source)
        weights = _fold_batch_norms(layers).state_dict()
        self.layers.load_state_dict({name: values.half() for name, values in weights.items()})


class Dino(nn.Module):
    """DINOv2 ViT-S/14, downloaded from the model hub on first use.

    It maps normalized images (N, 3, H, W), with H and W multiples of 14, to features (N, 768, H/14, W/14).
    """

    size_divisor = 14
    out_channels = 2 * 384
    hub_model = HubModel(
        "vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    )
    stored_elsewhere = True

    def __init__(self) -> None:
        super().__init__()
        self.network = self.hub_model.load(dynamic_img_size=True)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.network.patch_embed(images)
        grid_shape = patches.shape[1:3]
        middle = self.network.blocks[:_DINO_MIDDLE_DEPTH](self._embed_tokens(patches))
        last = self.network.norm(self.network.blocks[_DINO_MIDDLE_DEPTH:](middle))
        # The intermediate layer encodes position and texture, and the last one semantics.
        features = torch.cat([F.layer_norm(tokens, tokens.shape[-1:]) for tokens in (middle, last)], -1)
        return features[:, 1:].mT.unflatten(2, grid_shape)

    def load_pretrained_weights(self) -> None:
        """Do nothing: the constructor has loaded the pretrained weights."""

    def _embed_tokens(self, patches: Tensor) -> Tensor:
        """Prepend the class token to `patches` (N, h, w, C), and add the position embeddings."""
        from timm.layers import resample_abs_pos_embed

        # timm antialiases the position embeddings. DINOv2 does not, and the heads were trained without it.
        positions = resample_abs_pos_embed(self.network.pos_embed, list(patches.shape[1:3]), antialias=False)
        return torch.cat([self.network.cls_token.expand(len(patches), -1, -1), patches.flatten(1, 2)], 1) + positions


def _create_zeroed_layers() -> nn.Sequential:
    with torch.device("meta"):  # Randomly initializing five million weights would take longer than loading them.
        layers = mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features[: _STRIDE_16_END + 1]
    layers.to_empty(device="cpu").eval()
    for values in layers.state_dict().values():
        values.zero_()
    return layers


def _fold_batch_norms(layers: nn.Sequential) -> nn.Sequential:
    """Fold each batch norm into its convolution, in place."""
    for block in layers.modules():
        if isinstance(block, Conv2dNormActivation):
            block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()
    return layers.to(memory_format=torch.channels_last)
