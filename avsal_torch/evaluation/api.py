"""`avsal evaluate`: scoring several models on one data set."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from avsal_torch.errors import InputError
from avsal_torch.evaluation.areas import read_areas
from avsal_torch.evaluation.groups import compare_groups, resolve_group_columns
from avsal_torch.evaluation.long_tables import LongTableBuilder
from avsal_torch.evaluation.map_sources import MapSource, ModelMapSource, SavedMapSource, create_ablations
from avsal_torch.evaluation.scoring import Scorer
from avsal_torch.evaluation.summary import Summary
from avsal_torch.evaluation.trials import prepare_trials
from avsal_torch.gaze.dataset import open_dataset
from avsal_torch.gaze.stimulus import hash_dataset
from avsal_torch.inference.cache import FeatureCache
from avsal_torch.metrics.scorer import HUMANS
from avsal_torch.model import SaliencyModel
from avsal_torch.presets.composition import SCORING_KEYS, ConfigRequest
from avsal_torch.presets.factory import build_model, load_model
from avsal_torch.presets.schema import MetricSettings
from avsal_torch.presets.serialization import get_provenance
from avsal_torch.utils.files import AnyPath, make_missing_path_error


def evaluate(
    data: AnyPath,
    models: Sequence[AnyPath | SaliencyModel] = ("default",),
    maps: Iterable[AnyPath] = (),
    ablate: bool = False,
    overrides: Sequence[str] = (),
    device: str = "auto",
    by: Sequence[str] = (),
    areas: Sequence[AnyPath] = (),
) -> Summary:
    """Score models against recorded gaze, with the centre prior and inter-observer agreement as baselines.

    Args:
        data: A directory of stimuli with fixation tables, or a public data set.
        models: Presets, model directories, YAML files or loaded models. A loaded model is named "model N", where N is
            its position in the list, from 1.
        maps: Directories of saved maps to score as well.
        ablate: Also score each model without each of its streams, and with its audio shifted in time.
        overrides: Settings under `model`, `gaze`, `metrics` and `cache`, as on the command line.
        device: The device that the models run on.
        by: Columns of the fixation tables whose groups or conditions are compared.
        areas: Tables of areas of interest, or directories of `STEM.tracks.csv` files.

    Returns:
        The scores, their means and confidence intervals, and the tables per fixation, frame and area.

    Example:
        >>> summary = evaluate("study", ["mms"])
        >>> summary.estimates["mms"]["nss"].mean > summary.estimates["centre"]["nss"].mean
        True
    """
    data = Path(data)
    requested_models = {
        f"model {position}" if isinstance(model, SaliencyModel) else str(model): model
        for position, model in enumerate(models, 1)
    }
    configs = {
        name: ConfigRequest(model, overrides, data).compose(SCORING_KEYS)
        for name, model in requested_models.items()
        if not isinstance(model, SaliencyModel)
    }
    non_model_keys = [key for key in SCORING_KEYS if key != "model"]
    config = next(iter(configs.values()), None) or ConfigRequest(None, overrides, data).compose(non_model_keys)
    cache, settings = FeatureCache(**config["cache"]), MetricSettings(**config["metrics"])
    loaded_models = {
        name: model if isinstance(model, SaliencyModel) else build_model(configs[name]["model"], device)
        for name, model in requested_models.items()
    }
    stimuli = open_dataset(data, config["gaze"])
    group_columns = resolve_group_columns(by, stimuli)
    areas_by_stimulus = read_areas(list(map(Path, areas)), stimuli)

    sources: dict[str, MapSource] = {}
    ablation_parents: dict[str, str] = {}
    for name, model in loaded_models.items():
        ablations = create_ablations(name, model, cache) if ablate else {}
        sources |= {name: ModelMapSource(model, cache, include_streams=True)} | ablations
        ablation_parents |= dict.fromkeys(ablations, name)
    for directory in map(Path, maps):
        if not directory.is_dir():
            raise InputError(f"{directory}: {make_missing_path_error(directory)}")
        saved_maps, name = SavedMapSource(directory), directory.resolve().name
        for stimulus in stimuli:  # Report missing maps before any model runs.
            saved_maps.find_path(stimulus)
        sources[f"maps in {directory}" if name in (*sources, "centre", HUMANS) else name] = saved_maps
    detailed_names = list(sources) or ["centre"]
    centre_prior = loaded_models.setdefault("centre", load_model("centre", [f"model.size={settings.size}"], device))
    sources.setdefault("centre", ModelMapSource(centre_prior, cache))

    first_model = next(iter(loaded_models.values()))
    trials, unreadable_count = prepare_trials(stimuli, first_model, cache)
    table_builder = LongTableBuilder(sources, detailed_names, areas_by_stimulus)
    scorer = Scorer(trials, cache, first_model, settings)
    scores = scorer.score(sources, include_humans=True, block_hook=table_builder.record_trial)
    tables = table_builder.build_tables()
    groups = compare_groups(tables.by_fixation, group_columns) if group_columns else None
    provenance = {section: config[section] for section in ("gaze", "metrics")}
    provenance["models"] = {name: get_provenance(model) for name, model in loaded_models.items()}
    data_hash = hash_dataset(stimuli)
    return Summary(scores, settings, data, unreadable_count, *tables, groups, provenance, data_hash, ablation_parents)
