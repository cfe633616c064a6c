"""The output kinds of `--save` and their file suffixes. `--help` lists them, so this module must not import torch."""

OUTPUT_SUFFIXES = {
    "maps": ".npz",
    "streams": ".npz",
    "video": ".maps.mkv",
    "overlay": ".overlay.mp4",
    "summary": ".summary.png",
    "panels": ".panels.png",
    "png": ".maps",
    "points": ".points.csv",
    "tracks": ".tracks.csv",
    "report": ".report",
    "provenance": ".provenance.json",
}
IMAGE_OUTPUT_SUFFIXES = OUTPUT_SUFFIXES | {"overlay": ".overlay.png"}
RESULT_KINDS = ("maps", "video")  # readable by `load_result`, with embedded provenance
KINDS_NEEDING_STREAMS = {"streams", "panels", "report"}
