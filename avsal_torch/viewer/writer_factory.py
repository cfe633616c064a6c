"""Creating an `OutputWriter` that can write the viewer's reports too."""

from collections.abc import Collection, Sequence
from pathlib import Path

from avsal_torch.media.inputs import Input
from avsal_torch.model import SaliencyModel
from avsal_torch.outputs.output_writer import OutputWriter


def create_output_writer(
    model: SaliencyModel, inputs: Sequence[Input], directory: Path, save: Collection[str]
) -> OutputWriter:
    """Return a writer for any kinds of output. The arguments are those of `OutputWriter`."""
    if "report" not in save:
        return OutputWriter(model, inputs, directory, save)
    from avsal_torch.viewer.report import ReportWriter  # It imports pandas and the gaze readers, which is slow.

    return OutputWriter(model, inputs, directory, save, reports=ReportWriter())
