"""Synthetic eye-tracking data sets: videos of two discs, one of which is the audio source, and six observers."""

import numpy as np

from avsal_torch.media.synthetic import generate_two_discs
from avsal_torch.media.writer import write_scene

GROUPS = ("control", "patient")  # of observers 0 to 2, and 3 to 5


def write_gaze_dataset(directory, clips=4, seconds=2, follow_sound=0.9, shape=(90, 160)):
    """Write videos and a fixations.csv.

    Args:
        directory: The output directory.
        clips: Number of videos.
        seconds: Duration of each video.
        follow_sound: Probability that a fixation is on the audio source rather than the other disc.
        shape: Frame height and width.

    Returns:
        `directory`.
    """
    directory.mkdir(exist_ok=True)
    rng, lines = np.random.default_rng(0), ["stimulus,observer,start_s,duration_s,x,y,group"]
    for seed in range(clips):
        scene, source_index = generate_two_discs(seed, seconds, shape), seed % 2
        write_scene(directory / f"clip{seed}.mp4", scene, source_index)
        for observer in range(6):
            for frame in range(0, len(scene.video), 5):
                disc_index = source_index if rng.random() < follow_sound else 1 - source_index
                x, y = scene.centres[frame, disc_index].numpy() + rng.normal(0, 3, 2)
                lines.append(f"clip{seed}.mp4,{observer},{frame / 25:.2f},0.2,{x:.1f},{y:.1f},{GROUPS[observer // 3]}")
    (directory / "fixations.csv").write_text("\n".join(lines))
    return directory


def write_smi_study(directory):
    """Write four videos, one SMI sample file per observer, and a participants.csv to a new `directory`.

    Controls always look at the audio source. Half of the patients' samples are uniformly random.
    """
    directory.mkdir()
    rng, scenes = np.random.default_rng(0), [generate_two_discs(seed, 2, (90, 160)) for seed in range(4)]
    for seed, scene in enumerate(scenes):
        write_scene(directory / f"clip{seed}.mp4", scene, seed % 2)
    for observer in range(6):
        lines = [f"## Subject:\tp{observer}", "## Calibration Area:\t1920\t1080"]
        lines.append("Time\tType\tTrial\tR POR X [px]\tR POR Y [px]")
        for seed, scene in enumerate(scenes):
            lines.append(f"{seed * 3_000_000}\tMSG\t1\t# Message: clip{seed}.mp4")
            for frame, centres in enumerate(scene.centres.numpy()):
                is_random = observer >= 3 and rng.random() < 0.5
                x, y = 12 * (rng.uniform(0, [160, 90]) if is_random else centres[seed % 2] + rng.normal(0, 2, 2))
                lines.append(f"{seed * 3_000_000 + frame * 40_000}\tSMP\t1\t{x:.2f}\t{y:.2f}")
        (directory / f"p{observer}-eye_data Samples.txt").write_text("\n".join(lines))
    group_rows = (f"p{observer},{GROUPS[observer // 3]}" for observer in range(6))
    (directory / "participants.csv").write_text("\n".join(["participant,group", *group_rows]))
