"""The MTCNN face detector, batched over images and boxes."""

import math
from functools import partial
from pathlib import Path

import facenet_pytorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, roi_align

from avsal_torch.errors import InputError
from avsal_torch.ops.geometry import Shape, get_spatial_shape, scale_to_long_side
from avsal_torch.ops.nms import NmsResult, run_batched_nms
from avsal_torch.ops.tensor_cache import cache_tensor, get_constant_vector
from avsal_torch.utils.hashing import hash_file
from avsal_torch.utils.threads import split_on_cpu

# A face is a row of 15 fields. Positions and sizes are (x, y), as fractions of the image's width and height.
SCORE = 0
CENTRE = slice(1, 3)
LANDMARKS = slice(3, 13)  # two eyes, the nose, two mouth corners
SIZE = slice(13, 15)
FACE_FIELD_COUNT = 15

SCORE_THRESHOLD = 0.7  # for all three networks. At the original 0.6, P-Net proposes 20% more boxes but no more faces.
ONET_CROP_SIZE = 48

_RNET_CROP_SIZE = 24
_PNET_CELL_SIZE, _PNET_STRIDE = 12, 2  # A cell is the receptive field of one output.
_PNET_IOU_THRESHOLD, _RNET_IOU_THRESHOLD, _ONET_IOU_THRESHOLD = 0.5, 0.6, 0.3
_MAX_ASPECT_RATIO = 16  # The pyramid does not grow for more elongated images.
_MAX_PROPOSALS_PER_FACE = 16  # bounds the work on images with face-like texture
_CPU_IMAGE_BATCH_SIZE, _CPU_CROP_BATCH_SIZE = 1, 64  # to stay in cache
_GPU_BASE_CROP_COUNT, _GPU_CROPS_PER_IMAGE = 64, 32  # The crop batch size, which bounds the memory used on crowds.

_WEIGHTS_SHA256 = {
    "pnet": "a2a71925e0b9996a42f63e47efc1ca19043e69558b5c523b978d611dfae49c8f",
    "rnet": "bbb937de72efc9ef83b186c49f5f558467a1d7e3453a8ece0d71a886633f6a86",
    "onet": "165bfbe42940416ccfb977545cf0e976d5bf321f67083ae2aaaa5c764280118d",
}


class MTCNN(nn.Module):
    """A face detector that runs facenet-pytorch's P-Net, R-Net and O-Net, with their pretrained weights.

    Crop boxes are rounded to whole pixels, so the gradient of the result is exactly that of O-Net.

    Args:
        min_face: The minimum face size, as a fraction of the square root of the image area.
        max_faces: The number of output rows per image.
        pyramid_step: The scale factor between pyramid levels. The original MTCNN uses 0.709.
    """

    stored_elsewhere = True

    def __init__(self, min_face: float, max_faces: int, pyramid_step: float = 0.709) -> None:
        super().__init__()
        self.min_face, self.max_faces, self.pyramid_step = min_face, max_faces, pyramid_step
        self.pnet, self.rnet, self.onet = _load_networks()
        self.requires_grad_(False)

    def forward(self, images: Tensor, min_score: float = SCORE_THRESHOLD) -> Tensor:
        """Detect faces.

        Args:
            images: (N, 3, H, W), in 0..1.
            min_score: The threshold on O-Net's score.

        Returns:
            The faces (N, max_faces, 15) by descending score, padded with rows of zeros.
        """
        if not (pyramid := self._list_pyramid_shapes(get_spatial_shape(images))):
            return images.new_zeros(len(images), self.max_faces, FACE_FIELD_COUNT)
        images = _normalize_images(images)
        with torch.no_grad():
            boxes, nms = _select_candidates(*self._propose_boxes(images, pyramid), _PNET_IOU_THRESHOLD)
            offsets, scores = _run_on_crops(self.rnet, images, boxes, nms, _RNET_CROP_SIZE)
            boxes, nms = _select_candidates(_apply_offsets(boxes, offsets), scores[..., 1], _RNET_IOU_THRESHOLD)
        offsets, points, scores = _run_on_crops(self.onet, images, boxes, nms, ONET_CROP_SIZE)
        landmarks = boxes[..., None, :2] + points.unflatten(-1, (2, 5)).mT * _get_box_sizes(boxes)[..., None, :]
        boxes = _apply_offsets(boxes, offsets)
        centres, sizes = box_convert(boxes, "xyxy", "cxcywh").unflatten(-1, (2, 2)).split(1, -2)
        image_size = get_constant_vector(boxes, *reversed(get_spatial_shape(images)))
        coordinates = torch.cat([centres, landmarks, sizes], -2) / image_size
        faces = torch.cat([scores[..., 1:], coordinates.flatten(-2)], -1)
        nms = run_batched_nms(boxes, scores[..., 1], min_score, _ONET_IOU_THRESHOLD)
        faces = faces.take_along_dim(nms.indices[..., None], 1) * nms.is_valid[..., None]
        return F.pad(faces, (0, 0, 0, self.max_faces - faces.shape[1]))  # Negative padding truncates.

    @torch.no_grad()
    def score_crops(self, crops: Tensor) -> Tensor:
        """Return O-Net's face score (N,) for `crops` (N, 3, ONET_CROP_SIZE, ONET_CROP_SIZE) in 0..1."""
        return self.onet(_normalize_images(crops).contiguous(memory_format=torch.channels_last))[2][:, 1]

    def _list_pyramid_shapes(self, image_shape: Shape) -> tuple[Shape, ...]:
        """Return the shapes of P-Net's inputs. In the first, a face of size `min_face` fills one cell."""
        aspect_ratio = min(max(image_shape) / min(image_shape), _MAX_ASPECT_RATIO)
        long_side = _PNET_CELL_SIZE / self.min_face * math.sqrt(aspect_ratio)
        shapes = []
        while min(shape := scale_to_long_side(image_shape, round(long_side))) >= _PNET_CELL_SIZE:
            shapes.append(shape)
            long_side *= self.pyramid_step
        return tuple(shapes)

    def _propose_boxes(self, images: Tensor, pyramid: tuple[Shape, ...]) -> tuple[Tensor, Tensor]:
        """Return P-Net's highest-scoring boxes (N, K, 4) and their scores (N, K)."""
        output = torch.cat([self._run_pnet(batch, pyramid) for batch in split_on_cpu(images, _CPU_IMAGE_BATCH_SIZE)])
        proposal_count = int((output[:, 0] > SCORE_THRESHOLD).sum(1).max())
        scores, indices = output[:, 0].topk(min(max(proposal_count, 1), _MAX_PROPOSALS_PER_FACE * self.max_faces))
        offsets = output[:, 1:].take_along_dim(indices[:, None], 2).mT
        return _apply_offsets(_make_cell_boxes(images, get_spatial_shape(images), pyramid)[indices], offsets), scores

    def _run_pnet(self, images: Tensor, pyramid: tuple[Shape, ...]) -> Tensor:
        """Return the score and the four box offsets (N, 5, cells) of every cell of every level."""
        level, outputs = images, []
        for shape in pyramid:
            level = F.interpolate(level, shape, mode="bilinear", antialias=level.shape[-1] > 2 * shape[1])
            offsets, scores = self.pnet(level := level.contiguous(memory_format=torch.channels_last))
            outputs.append(torch.cat([scores[:, 1:], offsets], 1).flatten(2))
        return torch.cat(outputs, 2)


@cache_tensor
def _make_cell_boxes(image_shape: Shape, pyramid: tuple[Shape, ...]) -> Tensor:
    """Return the receptive field (cells, 4) of each P-Net output, in image pixels."""
    boxes = []
    for shape in pyramid:
        # P-Net's pooling rounds up, so the last cell may extend one pixel past the edge.
        ys, xs = (
            torch.arange(0, level_size - _PNET_CELL_SIZE + 2, _PNET_STRIDE) * (image_size / level_size)
            for level_size, image_size in zip(shape, image_shape, strict=True)
        )
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        box_size = _PNET_CELL_SIZE * max(image_shape) / max(shape)
        boxes.append(torch.stack([x, y, x + box_size, y + box_size], -1).flatten(0, 1))
    return torch.cat(boxes)


def _normalize_images(images: Tensor) -> Tensor:
    return images.sub(0.5).mul_(255 / 128)


def _select_candidates(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, NmsResult]:
    """Apply NMS, and return the remaining boxes as squares on whole pixels, for the next network."""
    nms = run_batched_nms(boxes, scores, SCORE_THRESHOLD, iou_threshold)
    boxes = boxes.take_along_dim(nms.indices[..., None], 1)
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    half_sizes = _get_box_sizes(boxes).amax(-1, keepdim=True).clamp_min(2) / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], -1).round(), nms


def _run_on_crops(network: nn.Module, images: Tensor, boxes: Tensor, nms: NmsResult, crop_size: int) -> list[Tensor]:
    """Return the outputs (N, K, ...) of `network` on the crops of `boxes` (N, K, 4), with zeros for padding boxes."""
    is_valid = nms.is_valid.flatten()
    indices = is_valid.argsort(descending=True, stable=True)[: max(1, nms.total_count)]  # An empty batch would raise.
    regions = torch.cat([(indices // boxes.shape[1])[:, None], boxes.flatten(0, 1)[indices]], 1)
    # With a fixed sampling ratio, the cost does not grow with the box size, and the same faces are detected.
    sampling_ratio = crop_size // _RNET_CROP_SIZE
    crop = partial(roi_align, images, output_size=[crop_size, crop_size], sampling_ratio=sampling_ratio, aligned=True)
    batch_size = _CPU_CROP_BATCH_SIZE if images.is_cpu else _GPU_CROPS_PER_IMAGE * len(images) + _GPU_BASE_CROP_COUNT
    outputs = [network(crop(part).contiguous(memory_format=torch.channels_last)) for part in regions.split(batch_size)]
    rows = torch.cat([torch.cat(output, 1) for output in outputs])
    padded = rows.new_zeros(len(is_valid), rows.shape[1]).index_put((indices,), rows) * is_valid[:, None]
    return list(padded.unflatten(0, nms.is_valid.shape).split([part.shape[1] for part in outputs[0]], -1))


def _get_box_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    return boxes.addcmul(offsets, _get_box_sizes(boxes).tile(2))


def _load_networks() -> tuple[nn.Module, nn.Module, nn.Module]:
    """Return P-Net, R-Net and O-Net."""
    pnet, rnet, onet = map(_load_network, (facenet_pytorch.PNet, facenet_pytorch.RNet, facenet_pytorch.ONet))
    # These are equivalent but faster: with only ten channels, torch's layers do not vectorize.
    pnet.prelu1, pnet.pool1 = _RowWisePReLU(pnet.prelu1.weight), _SlicedMaxPool()  # type: ignore[arg-type, union-attr]
    return pnet, rnet, onet


def _load_network(network_class: type[nn.Module]) -> nn.Module:
    name = network_class.__name__.lower()
    path = Path(facenet_pytorch.__file__).parent / "data" / f"{name}.pt"
    # torch 2.16 cannot read this legacy format with `weights_only=True`, so verify the hash before unpickling.
    if hash_file(path) != _WEIGHTS_SHA256[name]:
        raise InputError(f"{path} has been changed (SHA-256 mismatch); reinstall facenet-pytorch")
    network = network_class(pretrained=False)
    network.load_state_dict(torch.load(path, weights_only=False))
    return network


class _RowWisePReLU(nn.Module):
    """A `PReLU` that processes each row of its input (N, C, H, W) as one vector of length W * C."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.movedim(1, -1)
        rows = F.prelu(pixels.flatten(0, 1).flatten(1), self.weight.repeat(features.shape[-1]))
        return rows.view(pixels.shape).movedim(-1, 1)


class _SlicedMaxPool(nn.Module):
    """`MaxPool2d(2, ceil_mode=True)`, computed from strided slices."""

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        rows = features[:, :, ::2].clone()
        rows[:, :, : height // 2].clamp_min_(features[:, :, 1::2])
        pooled = rows[..., ::2].clone()
        pooled[..., : width // 2].clamp_min_(rows[..., 1::2])
        return pooled
