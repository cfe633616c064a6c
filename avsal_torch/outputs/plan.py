"""Which outputs remain to be written for one input."""

from collections.abc import Collection, Mapping

from avsal_torch.outputs.kinds import IMAGE_OUTPUT_SUFFIXES, KINDS_NEEDING_STREAMS, OUTPUT_SUFFIXES, RESULT_KINDS
from avsal_torch.outputs.locations import OutputLocation
from avsal_torch.utils.output_manifest import Manifest


class Plan:
    """Compares the requested outputs with the existing ones, and raises `InputError` if the rest cannot be written.

    Existing outputs for the same input and job are kept, whether or not they are requested.

    Args:
        location: Where the outputs go. It must be locked.
        manifest: The new manifest. If the old one is for the same job, its other details are merged into it.
        save: The requested kinds, as `--save` names them.
        is_image: Whether the input is a single image.
        revisions: For each kind, whatever else it depends on, such as the package version. A requested output
            from another revision is written again.

    Attributes:
        paths: All the requested outputs.
        maps_path: The path of the `.npz` result, whether or not it is requested.
        kept: The names of the existing outputs that stay in the set.
        archived: The names of the existing outputs that contain more than their replacements.
        missing: The file name for each kind that has to be written.
        needs_model: Whether the stored result is insufficient to write those.
        is_manifest_current: Whether the stored manifest has the present paths of the input and the model.
    """

    def __init__(
        self,
        location: OutputLocation,
        manifest: Manifest,
        save: Collection[str],
        is_image: bool,
        revisions: Mapping[str, str],
    ) -> None:
        self.location, self.manifest = location, manifest
        requested = {"maps" if kind == "streams" else kind for kind in save}
        if requested.isdisjoint(RESULT_KINDS):
            requested.add("provenance")
        all_names = {
            kind: location.stem + suffix
            for kind, suffix in (IMAGE_OUTPUT_SUFFIXES if is_image else OUTPUT_SUFFIXES).items()
        }
        names = {kind: name for kind, name in all_names.items() if kind in requested}
        self.paths = [location.directory / name for name in names.values()]
        self.maps_path = location.directory / all_names["maps"]

        old = location.read_manifest()
        loses_streams = old is not None and old.details.get("streams") and "streams" not in save
        self.archived = [all_names["maps"]] if loses_streams else []
        if old is None or old.job != manifest.job or not old.has_same_input(manifest):
            old = Manifest()
        self.kept = set(old.outputs)
        manifest.details = old.details | manifest.details
        self.is_manifest_current = (old.source, old.details) == (manifest.source, manifest.details)
        old_revisions, has_streams = old.details.get("revisions", {}), old.details.get("streams", False)

        def is_current(kind: str) -> bool:
            return old_revisions.get(kind) == revisions[kind] and location.is_intact(all_names[kind], old)

        lacking = {"maps"} if "streams" in save and not has_streams else set()
        self.missing = {kind: name for kind, name in names.items() if kind in lacking or not is_current(kind)}
        manifest.details["revisions"] = old_revisions | {kind: revisions[kind] for kind in self.missing}
        lacks_streams = not has_streams and bool(lacking or self.missing.keys() & KINDS_NEEDING_STREAMS)
        self.needs_model = bool(self.missing) and (lacks_streams or not is_current("maps"))
        if self.missing:
            location.check(self.missing.values())
