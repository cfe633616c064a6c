import pytest
import torch

from avsal_torch import load_model
from avsal_torch.ops.gaussian import render_gaussians


def render_blobs(*x_positions):
    centres = torch.tensor([[x, 0.5] for x in x_positions])
    return render_gaussians(centres, torch.full_like(centres, 0.02), torch.ones(len(centres)), (45, 80))[None, None]


def compute_mass_per_third(fusion, audio):
    """Fuse a scene with faces in the left and middle thirds and an object in the right third."""
    streams = {"face": render_blobs(1 / 6, 1 / 2), "appearance": render_blobs(1 / 6, 1 / 2, 5 / 6), "audio": audio}
    return [third.sum().item() for third in fusion(streams).tensor_split(3, -1)]


def test_speech_redistributes_mass_among_faces_and_object_audio_moves_mass_to_object():
    fusion = load_model("default").fusion
    audio_maps = (0 * render_blobs(0.5), render_blobs(1 / 6), render_blobs(5 / 6))
    silent, speech, object_audio = (compute_mass_per_third(fusion, audio) for audio in audio_maps)
    assert speech[0] > 1.5 * silent[0] and speech[2] == pytest.approx(silent[2], rel=0.03)
    assert object_audio[2] > 2 * silent[2]
