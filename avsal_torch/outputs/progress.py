"""Progress bars that count frames."""

from typing import Self

from tqdm import tqdm

from avsal_torch.inference.jobs import PredictionJob
from avsal_torch.utils.log import escape_unprintable


def create_progress_bar(label: str, total: int | None, hidden: bool) -> tqdm:
    """Create a progress bar that counts frames.

    Args:
        label: The text before the bar. Unprintable characters are escaped.
        total: The expected frame count, if known.
        hidden: Whether to disable the bar.

    Returns:
        A bar that is erased when it is closed.
    """
    return tqdm(desc=escape_unprintable(label), total=total, unit="frame", leave=False, disable=hidden)


class JobProgressBars:
    """A context manager with one progress bar per running job.

    Args:
        enabled: Whether to display the bars.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bars: dict[PredictionJob, tqdm] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for bar in self._bars.values():
            bar.close()

    def update_job(self, job: PredictionJob) -> None:
        """Create, update or close a job's progress bar.

        Args:
            job: A running or finished job.
        """
        total = job.source.expected_frame_count if job.source else None
        if job.is_done or (total and job.frames_done >= total):
            if job in self._bars:
                self._bars.pop(job).close()
        elif self._enabled:
            if job not in self._bars:
                self._bars[job] = create_progress_bar(job.item.path.name, total, hidden=False)
            self._bars[job].update(job.frames_done - self._bars[job].n)
