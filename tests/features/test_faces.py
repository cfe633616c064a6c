import facenet_pytorch
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_convert, box_iou

from avsal_torch import InputError, load_model
from avsal_torch.features.faces.mtcnn import CENTRE, LANDMARKS, MTCNN, SCORE, SIZE
from avsal_torch.features.input_batch import InputBatch
from avsal_torch.streams import Window
from avsal_torch.streams.face import FaceStream
from benchmarks.harness import allow_legacy_weights
from tests.images import find_peak, load_portrait, paste_face


@pytest.fixture(scope="module")
def reference_mtcnn():
    with allow_legacy_weights():
        return facenet_pytorch.MTCNN(keep_all=True)


@pytest.fixture(scope="module")
def track_faces():
    """A function that runs a face stream window by window, and returns its faces and whether each is new."""
    model = load_model("paper", [f"model.streams.{name}=null" for name in ("spatial", "temporal", "audio")])
    default_stream = model.streams["face"]

    def track(video, stream=default_stream, window_length=500):
        model.streams["face"] = stream
        batch = InputBatch.from_tensors(video[None], None, 25, 16000, None)
        features = torch.cat([chunk["face"] for chunk in model.observe(batch.iterate_windows(1, window_length))], 1)
        faces, is_new = stream.get_tracks(features)
        return faces[0], is_new[0]

    return track


def convert_to_boxes(faces, width, height):
    boxes = torch.cat([faces[..., CENTRE], faces[..., SIZE]], -1)
    return box_convert(boxes, "cxcywh", "xyxy") * torch.tensor([width, height, width, height])


def generate_occluded_face(frame_count, occluded_frames):
    """Return a video of a static face that a nearly opaque patch covers in `occluded_frames`."""
    video = paste_face(torch.full((frame_count, 3, 90, 160), 0.4), [25] * frame_count)
    video[occluded_frames, :, 8:45, 25:70] = video[occluded_frames, :, 8:45, 25:70] * 0.1 + 0.38
    return video


def test_boxes_and_landmarks_match_reference_mtcnn(reference_mtcnn):
    image = torch.full((3, 270, 480), 0.4)
    image[:, 20:220, 30:230], image[:, 150:230, 350:430] = load_portrait(200), load_portrait(80)
    pixels = (image * 255).byte().permute(1, 2, 0).numpy()
    expected_boxes, _, expected_landmarks = reference_mtcnn.detect(pixels, landmarks=True)
    faces_in_blank_image, faces = MTCNN(0.053, 8)(torch.stack([torch.zeros_like(image), image]))
    assert not faces_in_blank_image.any()
    assert (faces[:, SCORE] > 0).sum() == len(expected_boxes) == 2
    iou, rows = box_iou(torch.tensor(expected_boxes.astype(np.float32)), convert_to_boxes(faces, 480, 270)).max(1)
    assert iou.min() > 0.8
    landmarks = faces[rows, LANDMARKS].view(2, 5, 2) * torch.tensor([480, 270])
    np.testing.assert_allclose(landmarks, expected_landmarks.astype(float), atol=4)


def test_detections_are_limited_to_max_faces():
    crowd = load_portrait(60).repeat(1, 3, 5)[None]
    assert (MTCNN(0.053, 32)(crowd)[..., SCORE] > 0).sum() == 15
    assert (MTCNN(0.053, 4)(crowd)[..., SCORE] > 0).sum() == 4


@pytest.mark.parametrize("shape", [(12, 12), (13, 40), (31, 17)])
def test_pnet_matches_reference_mtcnn(shape, reference_mtcnn):
    images = torch.rand(2, 3, *shape).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(MTCNN(0.053, 8).pnet(images), reference_mtcnn.pnet(images))


def test_weights_with_wrong_hash_are_not_unpickled(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    torch.save({}, tmp_path / "data" / "pnet.pt")
    monkeypatch.setattr("facenet_pytorch.__file__", tmp_path / "__init__.py")
    with pytest.raises(InputError, match="has been changed"):
        MTCNN(0.053, 8)


def test_tracker_follows_face_between_keyframes():
    lefts = [10 + 3 * i for i in range(25)]
    video = paste_face(torch.full((25, 3, 90, 160), 0.4), lefts)
    centres = FaceStream().tracker(Window.of(video[None])).faces[0, :, 0, CENTRE]
    np.testing.assert_allclose(centres[:, 0] * 160, np.array(lefts) + 22, atol=3.5)


def test_cut_triggers_detection_and_map_follows_one_frame_later():
    video = torch.cat([torch.full((5, 3, 90, 160), 0.9), paste_face(torch.full((4, 3, 90, 160), 0.2), [100] * 4)])
    maps = FaceStream().maps(Window.of(video[None]), (90, 160))[0]
    assert not maps[:6].any()
    assert maps[6].max() > 0.9
    assert find_peak(maps[6]) == pytest.approx((122, 26), abs=3)


def test_tracker_recalls_confident_detections_of_reference_mtcnn(reference_mtcnn, data):
    from avsal_torch.media.inputs import find_inputs

    tracker, is_recalled = FaceStream().tracker, []
    for item in find_inputs([data / "conversations"]):
        source = item.open()
        source.end = source.first_timestamp + 8
        frames = np.stack([frame.image for frame in source.read_frames((270, 480))])
        faces = tracker(Window.of(torch.from_numpy(frames).movedim(-1, 1)[None], fps=source.fps)).faces[0]
        for index in range(5, len(frames), 17):
            boxes, scores = reference_mtcnn.detect(frames[index])
            if boxes is not None:
                confident_boxes = torch.tensor(boxes[scores.astype(float) >= 0.95].astype(np.float32))
                iou = box_iou(confident_boxes, convert_to_boxes(faces[index], 480, 270))
                is_recalled += (iou.amax(1) > 0.5).tolist()
    assert len(is_recalled) > 100
    assert np.mean(is_recalled) >= 0.95


@pytest.mark.parametrize("window_length", [7, 13, 500])
def test_track_survives_occlusion_in_same_row(window_length, track_faces):
    faces, is_new = track_faces(generate_occluded_face(100, slice(20, 60)), window_length=window_length)
    assert (faces[:, 0, SCORE] > 0.7).all()
    assert not faces[:, 1:, SCORE].any()
    assert is_new[:, 0].tolist() == [True] + [False] * 99


def test_track_ends_at_occlusion_without_hold(track_faces):
    faces, _ = track_faces(generate_occluded_face(100, slice(20, 60)), FaceStream(hold_s=0))
    assert not faces[26:65, :, SCORE].any()


def test_track_ends_after_max_misses_or_at_cut(track_faces):
    video = generate_occluded_face(110, slice(20, None))
    assert (track_faces(video)[0][:, 0, SCORE] > 0).sum() == 6 * 13  # two keyframes with detections, and four misses
    video[30:] = 0.9
    assert (track_faces(video)[0][:, 0, SCORE] > 0).sum() == 30


@pytest.mark.parametrize("keyframe_index", [13, 26])
def test_single_frame_detection_is_rejected(keyframe_index):
    video = torch.full((40, 3, 90, 160), 0.4)
    video[keyframe_index : keyframe_index + 1] = paste_face(video[:1].clone(), [60])
    assert FaceStream(hold_s=0).maps(Window.of(video[None]), (45, 80)).max() > 0.9
    assert FaceStream().maps(Window.of(video[None]), (45, 80)).max() < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_tracks_do_not_depend_on_window_length(seed, track_faces):
    """The detector is a stub with random scores. Each frame's intensity encodes its index."""
    generator = torch.Generator().manual_seed(seed)
    frame_scores = torch.rand(400, 3, generator=generator).pow(0.4) * (torch.rand(400, 3, generator=generator) < 0.5)
    # Frames are resized to a fixed long side, so a wide aspect ratio makes them cheap.
    video = (torch.arange(400) / 4000).view(-1, 1, 1, 1).expand(-1, 3, 2, 16)

    def decode_frame_indices(images):
        return (4000 * images[:, 0, 0, 0]).round()

    def detect_faces(images, min_score):
        scores = frame_scores[decode_frame_indices(images).long()]
        faces = torch.cat([scores[..., None], torch.tensor([0.2, 0.5, 0.8])[:, None].expand(len(scores), 3, 12)], -1)
        return F.pad(faces, (0, 2), value=0.1) * (scores > min_score)[..., None]

    stream = FaceStream(max_faces=3, key_interval_s=0.2, hold_s=0.6)
    stream.tracker.cascade.forward = detect_faces
    stream.tracker.cascade.score_crops = lambda crops: decode_frame_indices(crops) % 3
    expected, actual = (track_faces(video, stream, window_length) for window_length in (500, 4))
    torch.testing.assert_close(expected, actual)
    assert 0.3 < (expected[0][..., SCORE] > 0).float().mean() < 0.95


def test_track_keeps_row_and_position_behind_moving_occluder(track_faces):
    video, texture = paste_face(torch.full((75, 3, 90, 160), 0.4), [60] * 75), torch.rand(3, 9, 5)
    occluder = F.interpolate(0.3 + 0.3 * texture[None], (90, 50), mode="bilinear")[0]
    for index in range(55):
        video[index, :, :, 2 * index : 2 * index + 50] = occluder
    faces, is_new = track_faces(video)
    assert not is_new[1:, 0].any() and not faces[:, 1:, SCORE].any()
    assert faces[-1, 0, CENTRE][0] * 160 == pytest.approx(82, abs=3)
    assert not track_faces(video, FaceStream(hold_s=0))[0][27, :, SCORE].any()
