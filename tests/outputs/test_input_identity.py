"""An input is identified by its content, and no sequence of commands loses a result."""

import io
import json
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from avsal_torch import InputError, evaluate, export, load_model, load_result, predict, train
from avsal_torch.cli import main
from avsal_torch.evaluation.map_sources import SavedMapSource
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.media.inputs import find_inputs
from avsal_torch.outputs.stored import list_stored_outputs
from avsal_torch.utils import arrays
from avsal_torch.utils.files import check_writable
from avsal_torch.utils.output_manifest import Manifest
from avsal_torch.utils.output_set import OutputSet
from avsal_torch.viewer.entries import create_stored_entry
from tests.output_files import list_visible_names, read_archive, read_csv_rows, read_files

OUTPUT_DIRECTORY = Path("out")


@pytest.fixture
def run_predict(avsal, workspace):
    return lambda arguments: avsal("predict", "-o", OUTPUT_DIRECTORY, "--model", "sr", *arguments.split())


def load_panel_metadata():
    return create_stored_entry(next(list_stored_outputs(OUTPUT_DIRECTORY))).load_panel().build_metadata()


def write_image(path, seed=0, size=16):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)).save(path)


def write_bitmap(path, left):
    """Write a 480 kB file in which `left` changes neither the size nor the first and last 64 kB."""
    pixels = np.zeros((400, 400, 3), np.uint8)
    pixels[180:220, left : left + 40] = 255
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("change", ["chmod", "touch", "move input", "upgrade"])
def test_adding_output_keeps_others_if_input_content_is_unchanged(change, run_predict, monkeypatch):
    run_predict("clip.mp4")
    before, path = read_files(OUTPUT_DIRECTORY), Path("clip.mp4")
    if change == "chmod":
        path.chmod(0o400)
    elif change == "touch":
        os.utime(path, (0, 0))
    elif change == "move input":
        path = path.rename("study/clip.mp4")
    else:
        monkeypatch.setattr("avsal_torch.outputs.output_writer.__version__", "99.0")
    assert run_predict(f"{path} --save points")[::2] == (0, [])
    assert before.items() < read_files(OUTPUT_DIRECTORY).items()
    assert "earlier" not in list_visible_names(OUTPUT_DIRECTORY)
    assert ("up to date" in run_predict(str(path))[1]) == (change != "upgrade")


def test_skipped_input_that_moved_is_found_at_its_new_path(run_predict):
    run_predict("clip.mp4")
    Path("clip.mp4").rename("study/clip.mp4")
    assert "up to date" in run_predict("study/clip.mp4")[1]
    assert next(list_stored_outputs(OUTPUT_DIRECTORY)).find_input().path == Path("study/clip.mp4")


def test_renamed_copy_of_project_skips_everything_including_reports(avsal, workspace, monkeypatch, tmp_path_factory):
    Path("directions.csv").write_text("time_s,sector\n0,2\n")

    def run_command():
        table = f"model.streams.direction={{kind:direction,table:'{Path('directions.csv').absolute()}'}}"
        return avsal(
            "predict", "study", "-o", OUTPUT_DIRECTORY, "--model", "sr", "--save", "maps,report", "--set", table
        )

    assert run_command()[0] == 0
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path_factory.mktemp("copy") / "renamed"))
    status, stdout, _ = run_command()
    assert status == 0 and sum("-> " in line and "up to date" in line for line in stdout.splitlines()) == 4


def test_new_content_at_same_path_reuses_stem_and_archives_old_results(run_predict):
    run_predict("clip.mp4")
    before = read_files(OUTPUT_DIRECTORY)
    shutil.copy("study/clip1.mp4", "clip.mp4")
    status, _, warnings = run_predict("clip.mp4")
    assert status == 0 and len(warnings) == 1 and read_archive(OUTPUT_DIRECTORY) == before
    np.testing.assert_allclose(
        load_result(OUTPUT_DIRECTORY / "clip.npz").saliency, predict("clip.mp4", "sr").saliency, atol=1e-5
    )


def test_excerpt_archives_outputs_of_whole_clip(run_predict):
    run_predict("clip.mp4")
    before = read_files(OUTPUT_DIRECTORY)
    assert run_predict("clip.mp4 --save overlay --end 0.2")[0] == 0 and read_archive(OUTPUT_DIRECTORY) == before


@pytest.mark.parametrize("seed", range(3))
def test_random_commands_never_delete_the_last_result_of_an_input(seed, run_predict):
    rng, predicted = np.random.default_rng(seed), set()
    for _ in range(12):
        path, image_seed = Path(rng.choice(["a/x.png", "b/x.png", "a/y.png"])), rng.integers(3)
        write_image(path, image_seed)
        kinds = rng.choice(["maps", "maps,overlay", "points"])
        assert run_predict(f"{path} --save {kinds} --set model.size={rng.choice([8, 9])}")[0] == 0
        if "maps" in kinds:
            predicted.add(find_inputs([path])[0].hash_content())
        assert {load_result(file).config["input_hash"] for file in OUTPUT_DIRECTORY.rglob("*.npz")} == predicted


def test_bitmaps_that_differ_only_in_the_middle_are_two_inputs(run_predict):
    write_bitmap("a/x.bmp", 20)
    run_predict("a/x.bmp --save maps")
    shutil.rmtree("a")
    write_bitmap("b/x.bmp", 340)
    run_predict("b/x.bmp --save maps")
    peaks = {path.name: load_result(path).saliency[0].sum(0).argmax() > 80 for path in OUTPUT_DIRECTORY.glob("*.npz")}
    assert peaks == {"x.npz": False, "b_x.npz": True}


def test_trained_on_distinguishes_bitmaps_that_differ_only_in_the_middle(workspace):
    for directory, left in (("a", 20), ("b", 340)):
        write_bitmap(f"{directory}/x.bmp", left)
        Path(directory, "fixations.csv").write_text("stimulus,x,y\n" + f"x.bmp,{left + 20},200\nx.bmp,200,210\n" * 2)
    model = train("a", "tuned", "mms", ["train.epochs=1", "train.steps=1", "train.holdout=0"])
    assert [evaluate(directory, [model]).scores[0].trained_on for directory in "ab"] == [True, False]


@pytest.mark.parametrize("kind", ["maps", "video", "png"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_evaluate_rejects_maps_of_edited_stimulus(kind, has_manifest, run_predict):
    write_bitmap("data/x.bmp", 20)
    Path("data/fixations.csv").write_text("stimulus,x,y\n" + "x.bmp,40,200\nx.bmp,200,210\n" * 2)
    run_predict(f"data --save {kind}")
    if not has_manifest:
        shutil.rmtree(OUTPUT_DIRECTORY / ".avsal")
    assert evaluate("data", [], [OUTPUT_DIRECTORY]).estimates["out"]["nss"].mean > 1
    write_bitmap("data/x.bmp", 340)
    with pytest.raises(InputError, match="predicted from other content"):
        evaluate("data", [], [OUTPUT_DIRECTORY])


@pytest.mark.parametrize("kinds", ["video,overlay", "overlay,png,panels"])
def test_missing_manifest_archives_existing_outputs(kinds, run_predict):
    run_predict(f"clip.mp4 --save {kinds}")
    before = read_files(OUTPUT_DIRECTORY)
    shutil.rmtree(OUTPUT_DIRECTORY / ".avsal")
    assert run_predict(f"clip.mp4 --save {kinds}")[0] == 0 and read_archive(OUTPUT_DIRECTORY) == before


def test_manifest_reads_grow_linearly_with_inputs_of_one_name(run_predict, monkeypatch):
    reads, read = [], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda path: reads.append(path) or read(path))
    counts = []
    for input_count in (5, 40):
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        paths = [f"sub{index}/video/clip.png" for index in range(input_count)]
        for index, path in enumerate(paths):
            write_image(path, index)
        reads.clear()
        run_predict(" ".join([*paths, "--save", "maps"]))
        assert run_predict(" ".join([*reversed(paths), "--save", "maps"]))[1].count("up to date") == input_count
        counts.append(len(reads) / input_count)
    assert counts[1] < 1.25 * counts[0]


def test_identical_inputs_of_one_command_each_get_outputs(run_predict):
    paths = [f"sub{index}/video/clip.png" for index in range(3)]
    for path in paths:
        write_image(path)
    assert [run_predict(" ".join([*paths, "--save", "maps"]))[1].count("up to date") for _ in range(2)] == [0, 3]
    assert list_visible_names(OUTPUT_DIRECTORY) == ["clip_1.npz", "clip_2.npz", "clip_3.npz"]


def test_symbolic_links_and_users_files_with_output_suffixes_are_inputs(avsal, clip, tmp_path):
    write_image(tmp_path / "logo.png")
    write_image(tmp_path / "google.maps" / "tile.png")
    shutil.copy(clip, tmp_path / "logo.overlay.mp4")
    (tmp_path / "alias.png").symlink_to("logo.png")
    (tmp_path / "broken.png").symlink_to("absent.png")
    (tmp_path / "google.maps" / "loop").symlink_to(tmp_path)
    for _ in range(2):  # In the second run, logo.npz exists next to logo.overlay.mp4.
        status, stdout, warnings = avsal(
            "predict", tmp_path, "-o", tmp_path, "--model", "sr", "--save", "maps", "--recursive"
        )
        assert status == 1 and stdout.count(" -> ") == 4 and len(warnings) == 2
        assert "loop is skipped" in warnings[0] and "link to absent.png, which does not exist" in warnings[1]
    assert {path.name for path in tmp_path.glob("*.npz")} == {"alias.npz", "logo.npz", "logo.overlay.npz"}


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject names that are not Unicode")
def test_name_that_is_not_utf8_gets_every_output(avsal, clip, tmp_path):
    name = os.fsdecode(b"caf\xe9.mp4")
    shutil.copy(clip, tmp_path / name)
    kinds = "points,summary,panels,report,overlay,png"
    assert avsal("predict", tmp_path, "-o", tmp_path / "out", "--model", "sr", "--save", kinds)[::2] == (0, [])
    assert json.loads(next((tmp_path / "out").glob("*.provenance.json")).read_bytes())["input"] == name


def test_name_outside_output_encoding_is_escaped(tmp_path, monkeypatch):
    write_image(tmp_path / "\u0436.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252", write_through=True))
    assert main(["predict", str(tmp_path), "-o", str(tmp_path / "out"), "--model", "sr"]) == 0
    assert b"\\u0436.npz" in buffer.getvalue()


def test_outputs_contain_no_absolute_path_but_viewer_command_restores_it(avsal, workspace):
    table = workspace / "study" / "directions.txt"
    table.write_text("time_s,sector\n0,2\n")
    command = ["predict", "clip.mp4", "-o", OUTPUT_DIRECTORY, "--model", "protoobject"]
    command += ["--save", "streams,report,provenance"]
    assert avsal(*command, "--end", 0.1, "--set", f"model.streams.direction.table={table}")[0] == 0
    stored_files = [path.read_bytes() for path in OUTPUT_DIRECTORY.rglob("*") if path.is_file()]
    assert not any(
        workspace.name.encode(encoding) in data for data in stored_files for encoding in ("utf-8", "utf-32-le")
    )
    arguments = shlex.split(load_panel_metadata()["command"])
    assert arguments[-1] == "model.streams.direction.table=study/directions.txt"


def test_result_is_not_memory_mapped_where_that_would_block_renaming(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_CAN_RENAME_MAPPED_FILES", False)
    monkeypatch.setattr(arrays, "_IN_MEMORY_BYTES", 1000)
    (expected := predict(clip, "sr")).save(path := tmp_path / "a.npz")
    result = load_result(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(result.saliency, expected.saliency)


def test_unwritable_directory_is_rejected_after_one_attempt(tmp_path, monkeypatch):
    attempts = []

    def deny_access(path, *_):
        attempts.append(path)
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Access is denied"):
        patch.setattr(os, "open", deny_access)
        check_writable(tmp_path)
    assert len(attempts) == 1


def test_excerpt_keeps_frame_indices_of_whole_clip(run_predict):
    assert run_predict("clip.mp4 --save maps,points,png --start 1 --end 1.1")[0] == 0
    assert {(row["frame"], row["time_s"]) for row in read_csv_rows(OUTPUT_DIRECTORY / "clip.points.csv")} == {
        ("25", "1"),
        ("26", "1.04"),
        ("27", "1.08"),
    }
    assert list_visible_names(OUTPUT_DIRECTORY / "clip.maps") == ["000025.png", "000026.png", "000027.png"]
    assert load_panel_metadata()["firstFrame"] == 25


def test_png_maps_score_like_exact_maps(avsal, workspace):
    assert avsal("predict", "study", "-o", OUTPUT_DIRECTORY, "--save", "png")[0] == 0
    estimates = evaluate("study", [load_model()], [OUTPUT_DIRECTORY]).estimates
    for metric in ("kl", "ig", "nss", "auc"):
        assert estimates["out"][metric].mean == pytest.approx(estimates["model 1"][metric].mean, rel=0.003)


def test_result_with_streams_is_archived_when_its_replacement_has_none(run_predict):
    write_image("x.png")
    run_predict("x.png --save streams")
    run_predict("x.png --save maps --model centre")
    (archived,) = OUTPUT_DIRECTORY.glob("earlier/*/x.npz")
    assert list(load_result(archived).streams) == ["sr"]


def test_rerun_archives_what_a_command_killed_after_its_commit_superseded(run_predict, monkeypatch):
    write_image("x.png")
    run_predict("x.png --save maps,points")
    with monkeypatch.context() as patch:
        patch.setattr(OutputSet, "clean_up", lambda self: None)  # as if killed before this step
        run_predict("x.png --save maps --model centre")
    assert not list(OUTPUT_DIRECTORY.glob("earlier/*/*"))
    assert "up to date" in run_predict("x.png --save maps --model centre")[1]
    assert [path.name for path in OUTPUT_DIRECTORY.glob("earlier/*/*")] == ["x.points.csv"]


def test_users_directory_named_earlier_with_timestamped_images_is_an_input(workspace):
    write_image("shots/earlier/20240101-120000.png")
    assert [item.path.name for item in find_inputs(["shots"], recursive=True)] == ["20240101-120000.png"]


def test_scores_are_archived_when_stimuli_swap_names(workspace):
    write_image("data/a.png", 0)
    write_image("data/b.png", 1)
    Path("data/fixations.csv").write_text("stimulus,x,y\n" + "a.png,4,4\nb.png,10,12\n" * 2)
    evaluate("data", ["sr"]).save(OUTPUT_DIRECTORY)
    first_scores = (OUTPUT_DIRECTORY / "scores.csv").read_bytes()
    write_image("data/a.png", 1)
    write_image("data/b.png", 0)
    evaluate("data", ["sr"]).save(OUTPUT_DIRECTORY)
    assert [path.read_bytes() for path in OUTPUT_DIRECTORY.glob("earlier/*/scores.csv")] == [first_scores]


def test_export_of_another_model_is_archived(workspace):
    model = load_model("hardware")
    for _ in range(2):
        export(model, OUTPUT_DIRECTORY, "q8.8", (24, 32))
    first_weights = (OUTPUT_DIRECTORY / "weights.bin").read_bytes()
    next(model.streams.parameters()).mul_(0.5)
    export(model, OUTPUT_DIRECTORY, "q8.8", (24, 32))
    assert [path.read_bytes() for path in OUTPUT_DIRECTORY.glob("earlier/*/weights.bin")] == [first_weights]


def test_saved_maps_are_rejected_after_the_stimulus_audio_file_changes(run_predict, caplog):
    shutil.copy("study/clip1.mp4", "audio.mp4")
    run_predict("study/clip0.mp4 --audio audio.mp4 --save maps")
    stimulus = open_dataset(Path("study"))[0]
    SavedMapSource(OUTPUT_DIRECTORY).find_path(stimulus)
    assert "an audio file that is not part of the stimulus" in caplog.text
    stimulus.input = replace(stimulus.input, audio=Path("audio.mp4"))
    assert SavedMapSource(OUTPUT_DIRECTORY).find_path(stimulus) == OUTPUT_DIRECTORY / "clip0.npz"
    shutil.copy("study/clip2.mp4", "audio.mp4")
    with pytest.raises(InputError, match="predicted from other content"):
        SavedMapSource(OUTPUT_DIRECTORY).find_path(stimulus)
