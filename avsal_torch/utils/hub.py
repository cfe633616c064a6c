"""Pretrained networks from the model hub."""

from pathlib import Path
from typing import Any, NamedTuple

from avsal_torch.errors import InputError
from avsal_torch.utils.hashing import hash_file

_WEIGHTS_FILE = "model.safetensors"


class HubModel(NamedTuple):
    """A timm model on huggingface.co, pinned to the weights that this package's heads were trained on.

    Attributes:
        name: The model's name in timm.
        revision: The commit to download.
        sha256: The expected hash of the weights file.
    """

    name: str
    revision: str
    sha256: str

    def load(self, **options: Any) -> Any:
        """Create the pretrained network.

        Args:
            options: Keyword arguments for `timm.create_model`.

        Returns:
            The network, in eval mode.
        """
        import timm  # The import is slow, and most runs do not need it.

        overlay = {"file": self.fetch_weights()}
        return timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay=overlay, **options).eval()

    def fetch_weights(self) -> Path:
        """Return the path of the verified weights. They are downloaded only if the hub's cache lacks them."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        repository, revisions = f"timm/{self.name}", (self.revision, "main")
        cached = [try_to_load_from_cache(repository, _WEIGHTS_FILE, revision=revision) for revision in revisions]
        paths = [Path(path) for path in cached if isinstance(path, str)]
        if verified := next((path for path in paths if hash_file(path) == self.sha256), None):
            return verified
        try:
            path = Path(hf_hub_download(repository, _WEIGHTS_FILE, revision=self.revision, force_download=bool(paths)))
        except Exception as error:  # The client's HTTP and storage backends share no other base class.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"cannot download {repository} from huggingface.co ({cause}); try again") from None
        if hash_file(path) != self.sha256:
            raise InputError(f"the download of {repository} does not have the expected SHA-256; try again")
        return path
