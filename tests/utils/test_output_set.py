"""Which files each command may replace, delete or move to `earlier/`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from avsal_torch import InputError, evaluate, load_model, load_result, predict, save_model
from avsal_torch.media.inputs import Input, find_inputs
from avsal_torch.outputs.output_writer import OutputWriter
from avsal_torch.utils.output_set import OutputSet
from avsal_torch.viewer.api import PredictionOptions, serve_viewer
from tests.output_files import list_visible_names, read_archive, read_files
from tests.synthetic_gaze import write_gaze_dataset

PREDICT = "predict clip.mp4 -o out --model sr --save maps,video,overlay,panels,png,points,report"
TRAIN = "train study -o out --model mms train.epochs=1 train.steps=1"
EVALUATE = "evaluate study -o out --model centre"
SWEEP = "sweep study -o out model=mms model.fusion.tau_a=0.2,0.6"


@pytest.fixture(scope="module")
def gaze_directory(tmp_path_factory):
    """Override the data set of `workspace` with shorter, smaller clips, since no test here depends on the maps."""
    return write_gaze_dataset(tmp_path_factory.mktemp("gaze_directory"), seconds=0.4, shape=(36, 64))


@pytest.fixture
def run_command(avsal, workspace):
    return lambda command_line: avsal(*command_line.split())


def write_user_file(name, text="user content"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            (PREDICT, f"clip{suffix}")
            for suffix in (".npz", ".overlay.mp4", ".points.csv", ".maps/0.png", ".report/a.txt")
        ),
        *((TRAIN + " --overwrite", name) for name in ("config.yaml", "weights.safetensors", "losses.png")),
        *((EVALUATE, name) for name in ("tests.csv", "comparison.png")),
        *((SWEEP, name) for name in ("ranking.csv", "best/config.yaml")),
        ("export -o out", "README.txt"),
        ("export -o out --format q8.8", "vectors/user.bin"),
    ],
)
def test_conflicting_user_file_fails_command_before_inference(command, name, run_command, workspace, monkeypatch):
    write_user_file(f"out/{name}")
    monkeypatch.setattr("avsal_torch.model.SaliencyModel.observe", None)
    status, _, errors = run_command(command)
    assert status and len(errors) == 1 and f"{name.split('/')[0]} would be overwritten" in errors[0]
    assert read_files(workspace / "out") == {name: b"user content"}


def test_python_api_refuses_to_overwrite_user_file(workspace, paper):
    np.savez("user.npz", saliency=np.ones(3))
    write_user_file("config.yaml")
    before = read_files(workspace)
    for save in (lambda: predict("clip.mp4", "sr").save("user.npz"), lambda: save_model(paper, ".")):
        with pytest.raises(InputError, match="would be overwritten"):
            save()
    assert read_files(workspace) == before


def test_demo_preserves_user_clip_with_same_name(run_command, workspace):
    write_user_file("out/two_discs.mp4")
    for _ in range(2):
        assert run_command("demo -o out --model centre")[0] == 0
    assert Path("out/two_discs.mp4").read_text() == "user content"
    assert [path.name for path in Path("out").glob("*.npz")] == ["two_discs_1.npz"]


def test_user_additions_and_edits_are_archived(run_command, workspace):
    run_command(PREDICT)
    write_user_file("out/clip.maps/notes.txt")
    write_user_file("out/clip.report/.DS_Store")
    edited = Path("out/clip.points.csv").read_text() + "user,added,row\n"
    write_user_file("out/clip.points.csv", edited)
    assert run_command(f"{PREDICT} --set model.size=20")[0] == 1
    assert run_command("predict clip.mp4 -o out --model centre --save maps")[0] == 0
    assert list_visible_names(workspace / "out") == ["clip.npz", "earlier"]
    archive = read_archive(workspace / "out")
    assert archive["clip.points.csv"] == edited.encode() and "clip.maps/notes.txt" in archive


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SWEEP, "sweep study -o out model=out/best model.fusion.tau_s=0.1,0.4"),
        (SWEEP, "sweep study -o out model=mms,out/best"),
        (TRAIN, f"{TRAIN} --overwrite train.teacher=out"),
        (TRAIN, f"{TRAIN} --overwrite --model out"),
        (TRAIN, f"{TRAIN} --overwrite model.weights=out/weights.safetensors"),
    ],
)
def test_input_model_is_never_overwritten(first, second, run_command, workspace):
    assert run_command(first)[0] == 0
    before = read_files(workspace / "out")
    status, _, errors = run_command(second)
    assert status == 2 and "is an input" in errors[0] and read_files(workspace / "out") == before


def test_replacing_trained_model_requires_overwrite(run_command, workspace, paper):
    assert run_command(TRAIN)[0] == 0
    before = read_files(workspace / "out")
    assert "--overwrite" in run_command(f"{TRAIN} model.size=40")[2][0]
    with pytest.raises(InputError, match="overwrite=True"):
        save_model(paper, "out")
    assert read_files(workspace / "out") == before
    assert run_command(f"{TRAIN} model.size=40 --overwrite")[::2] == (0, []) and load_model("out").size == 40
    for overwrite in (True, False):
        save_model(paper, "out", overwrite)
    assert list_visible_names(workspace / "out") == ["config.yaml", "earlier", "weights.safetensors"]
    assert set(read_archive(workspace / "out")) == {"losses.csv", "losses.png", "provenance.json"}


def test_later_input_with_same_stem_gets_distinct_stable_name(run_command, workspace):
    Path("b").mkdir()
    shutil.copy("study/clip1.mp4", "b/clip.mp4")
    run_command("predict clip.mp4 -o out --model sr")
    first = read_files(workspace / "out")
    for size in (20, 40):
        assert run_command(f"predict b/clip.mp4 -o out --model sr --save maps --set model.size={size}")[::2] == (0, [])
    assert list_visible_names(workspace / "out") == ["b_clip.npz", "clip.npz", "clip.overlay.mp4"]
    assert (
        load_result("out/b_clip.npz").saliency.shape[2] == 40 and first.items() <= read_files(workspace / "out").items()
    )


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_outputs_stay_managed_after_project_is_moved_or_copied(relocate, run_command, workspace):
    run_command("predict study/clip0.mp4 -o study/out --model sr")
    relocate("study", "elsewhere")
    assert "up to date" in run_command("predict elsewhere/clip0.mp4 -o elsewhere/out --model sr")[1]
    assert run_command("predict elsewhere/clip0.mp4 -o elsewhere/out --model centre")[::2] == (0, [])
    assert list_visible_names(workspace / "elsewhere/out") == ["clip0.npz", "clip0.overlay.mp4"]
    assert str(workspace) not in "".join(path.read_text() for path in Path("elsewhere/out/.avsal").iterdir())


def test_viewer_does_not_replace_existing_result(run_command, workspace):
    run_command("predict clip.mp4 -o out --model sr")
    before = read_files(workspace / "out")
    for _ in range(2):
        with serve_viewer(
            [Path("clip.mp4")], PredictionOptions(lambda: [load_model("mms")], output_directory=Path("out"))
        ):
            pass
    after = read_files(workspace / "out")
    (new_name,) = after.keys() - before.keys()
    assert before.items() <= after.items() and "temporal" in load_result(f"out/{new_name}").streams


def test_changed_settings_supersede_set_and_same_settings_extend_it(run_command, workspace):
    run_command(PREDICT)
    before = read_files(workspace / "out")
    status, _, warnings = run_command("predict clip.mp4 -o out --model centre --save points")
    assert status == 0 and "clip.npz" in warnings[0] and "moved to out/earlier/" in warnings[0]
    assert list_visible_names(workspace / "out") == ["clip.points.csv", "clip.provenance.json", "earlier"]
    del before["clip.points.csv"]
    assert read_archive(workspace / "out") == before
    shutil.rmtree("out/earlier")
    skipped = [
        "up to date" in run_command(f"predict clip.mp4 -o out --model centre --save {kinds}")[1]
        for kinds in ("points", "maps", "overlay", "maps,points", "streams", "maps,overlay")
    ]
    assert skipped == [True, False, False, True, False, True] and load_result("out/clip.npz").streams
    assert list_visible_names(workspace / "out") == [
        "clip.npz",
        "clip.overlay.mp4",
        "clip.points.csv",
        "clip.provenance.json",
    ]


@pytest.mark.parametrize("command", [EVALUATE, SWEEP])
def test_scores_are_replaced_for_same_data_and_archived_for_changed_data(command, run_command, workspace):
    assert [run_command(command)[::2] for _ in range(2)] == [(0, [])] * 2
    assert len(list(Path("out").glob("jobs-*"))) == (command == SWEEP)
    shutil.copytree("study", "copy")
    assert run_command(command.replace("study", "copy"))[::2] == (0, [])
    before, table = read_files(workspace / "out"), Path("study/fixations.csv")
    table.write_text(table.read_text().rpartition("\n")[0])
    status, _, warnings = run_command(command)
    assert status == 0 and "moved to" in warnings[0] and read_archive(workspace / "out") == before


@pytest.mark.parametrize("output_directory", ["study", "study/out"])
def test_input_search_skips_package_outputs(output_directory, run_command, workspace):
    Path("study/fixations.csv").rename("study/export.csv")
    expected_scores = evaluate("study", ["sr"]).scores
    for command in (PREDICT.replace("clip.mp4", "study"), EVALUATE, SWEEP, TRAIN, "export -o out --format q8.8"):
        assert run_command(command.replace("-o out", f"-o {output_directory}"))[::2] == (0, [])
    points = Path(output_directory, "clip0.points.csv").read_text()
    write_user_file("study/clip1.csv", "\ufeff" + points.replace(",", ";"))  # renamed, and saved by a spreadsheet
    assert evaluate("study", ["sr"]).scores == expected_scores
    shutil.rmtree(f"{output_directory}/.avsal")
    assert evaluate("study", ["sr"]).scores == expected_scores
    assert [item.name for item in find_inputs(["study"], recursive=True)] == [f"clip{index}" for index in range(4)]


def test_user_image_with_output_name_is_an_input(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "comparison.png")
    assert [item.name for item in find_inputs([tmp_path])] == ["comparison"]


def test_concurrent_writers_to_one_directory_lose_no_output(workspace):
    paths = [Path("clip.mp4"), Path("clip.mp4")]
    for index in (1, 2):
        Path(f"{index}").mkdir()
        paths.append(Path(shutil.copy(f"study/clip{index}.mp4", f"{index}/clip.mp4")))
    model, barrier = load_model("sr"), threading.Barrier(len(paths))

    def write_outputs(path):
        barrier.wait()
        return OutputWriter(model, [item := Input(path, "clip")], Path("out"), ["maps", "overlay"])(item)

    with ThreadPoolExecutor(len(paths)) as pool:
        outcomes = list(pool.map(write_outputs, paths))
    assert [outcome.error for outcome in outcomes] == [""] * 4 and sum(outcome.skipped for outcome in outcomes) == 1
    assert len(list_visible_names(workspace / "out")) == 6
    for path, outcome in zip(paths, outcomes, strict=True):
        np.testing.assert_allclose(load_result(outcome.written[0]).saliency, predict(path, model).saliency, atol=1e-5)


def write_set(directory, text):
    with OutputSet(directory, "set", ["a", "b"]).stage() as staging_directory:
        for name in "ab":
            (staging_directory / name).write_text(text)


def fail_renames(patch, failing_indices, error):
    def rename(source, target, indices=count(), original_rename=Path.rename):  # noqa: B008
        if next(indices) in failing_indices:
            raise error
        return original_rename(source, target)

    patch.setattr(Path, "rename", rename)


@pytest.mark.parametrize("index", range(6))
def test_kill_during_commit_mixes_no_sets_and_loses_no_file(index, tmp_path, monkeypatch):
    write_set(tmp_path, "old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_renames(patch, range(index, 99), KeyboardInterrupt)
        write_set(tmp_path, "new")
    assert len(set(read_files(tmp_path).values())) <= 1
    missing = {name: b"old" for name in "ab" if read_files(tmp_path).get(name) != b"old"}
    write_set(tmp_path, "again")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["again"] * 2 and read_archive(tmp_path) == missing


@pytest.mark.parametrize("index", range(6))
def test_failed_rename_restores_previous_set(index, tmp_path, monkeypatch):
    """On Windows, a file that another program has open cannot be renamed."""
    write_set(tmp_path, "old")
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        fail_renames(patch, [index], PermissionError)
        write_set(tmp_path, "new")
    assert read_files(tmp_path) == {"a": b"old", "b": b"old"}
    write_set(tmp_path, "again")
    assert read_files(tmp_path) == {"a": b"again", "b": b"again"}


def test_output_name_is_independent_of_other_inputs(run_command):
    Path("other").mkdir()
    shutil.copy("study/clip1.mp4", "other/clip.mp4")
    assert run_command("predict clip.mp4 -o out --model centre --save maps")[0] == 0
    assert run_command("predict other/clip.mp4 clip.mp4 -o out --model sr --save maps")[0] == 0
    assert "up to date" in run_command("predict other/clip.mp4 -o out --model sr --save maps")[1]
    assert list_visible_names(Path("out")) == ["clip.npz", "other_clip.npz"]
    assert list(load_result("out/clip.npz").config["model"]["streams"]) == ["sr"]


def test_replacing_trained_sweep_winner_requires_overwrite(run_command):
    assert run_command(f"{SWEEP} train.epochs=1 train.steps=1 holdout=0.25")[0] == 0
    status, _, errors = run_command(SWEEP)
    assert status == 2 and "--overwrite" in errors[0] and run_command(f"{SWEEP} --overwrite")[0] == 0


def test_same_size_edit_in_middle_of_table_is_detected(run_command):
    run_command("predict clip.mp4 -o out --model sr --save maps,points")
    edited = Path("out/clip.points.csv").read_bytes().replace(b"\n5,", b"\n8,")
    Path("out/clip.points.csv").write_bytes(edited)
    assert run_command("predict clip.mp4 -o out --model centre --save maps,points")[0] == 0
    assert read_archive(Path("out")) == {"clip.points.csv": edited}


def test_model_with_hook_is_never_skipped_as_up_to_date(workspace):
    def is_skipped(model):
        return OutputWriter(model, [item := Input(Path("clip.mp4"), "clip")], Path("out"), "maps")(item).skipped

    hooked = load_model("sr")
    hooked.streams["sr"].register_forward_hook(lambda module, inputs, maps: maps.flip(-1))
    assert [is_skipped(model) for model in (load_model("sr"), load_model("sr"), hooked)] == [False, True, False]
