"""`avsal sweep`: a Hydra multirun over settings, whose best config is tested on held-out stimuli."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from avsal_torch.errors import InputError, make_unknown_name_error
from avsal_torch.gaze.stimulus import hash_dataset
from avsal_torch.metrics.functional import METRICS
from avsal_torch.presets import search_path
from avsal_torch.presets.composition import SWEEP_KEYS, format_override, parse_override
from avsal_torch.presets.factory import build_model, list_model_files
from avsal_torch.presets.serialization import (
    PROVENANCE_FILE,
    TRAINED_JOB,
    get_provenance,
    write_model,
    write_provenance,
)
from avsal_torch.sweeps.config_loader import JobConfigLoader
from avsal_torch.sweeps.effects import save_effects_figure
from avsal_torch.sweeps.jobs import SweepTask, read_sweep_results
from avsal_torch.sweeps.ranking import report_held_out_test, report_ranking
from avsal_torch.sweeps.search_space import SearchSpace
from avsal_torch.utils.devices import select_device
from avsal_torch.utils.figures import list_figure_names
from avsal_torch.utils.log import log
from avsal_torch.utils.output_manifest import Manifest, SourceInfo
from avsal_torch.utils.output_set import OutputSet, ProtectedPaths

_RANKING_NAME = "ranking.csv"
_FIGURE_NAME = "sweep.png"
_HELD_OUT_NAME = "held_out.txt"
_BEST_MODEL_NAME = "best"
_PROVENANCE_NAME = f"sweep.{PROVENANCE_FILE}"
_OUTPUT_NAMES = (_RANKING_NAME, *list_figure_names(_FIGURE_NAME), _HELD_OUT_NAME, _PROVENANCE_NAME, _BEST_MODEL_NAME)
_JOBS_DIRECTORY_PREFIX = "jobs-"
_PROVENANCE_KEYS = ("gaze", "metrics", "train", "metric", "holdout", "seed")
_DEFAULT_HYDRA_OVERRIDES = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.job.chdir=false")


def run_sweep(
    data: Path,
    arguments: Sequence[str],
    output: str | None = None,
    config_dir: Path | None = None,
    overwrite: bool = False,
    figures: Sequence[str] = (),
) -> int:
    """Run a sweep, and write its ranking, its figure, its held-out test and its best model.

    Args:
        data: A directory of stimuli with fixation tables, or a public data set.
        arguments: Overrides in Hydra's multirun grammar.
        output: The output directory. The default is the config's `output`.
        config_dir: A directory with more options for the config groups, such as experiments.
        overwrite: Replace the trained model of an earlier sweep.
        figures: Formats to write in addition to PNG: "svg", "pdf" or both.

    Returns:
        The number of stimuli that could not be read.
    """
    space = SearchSpace.from_arguments(data.absolute(), arguments, config_dir)
    config = space.start_config
    metric, average, output_directory = config["metric"], config["metrics"]["average"], Path(output or config["output"])
    _check_sweep_settings(space)
    outputs = OutputSet(output_directory, "sweep", _OUTPUT_NAMES, ProtectedPaths(_list_input_files(space)))
    outputs.check()
    old_manifest, best_directory = outputs.read_manifest(), output_directory / _BEST_MODEL_NAME
    was_trained = (
        old_manifest and old_manifest.job == TRAINED_JOB and outputs.is_unedited(_BEST_MODEL_NAME, old_manifest)
    )
    if was_trained and not overwrite:
        raise InputError(f"{best_directory} is a trained model; choose another output directory, or give --overwrite")
    select_device(config["device"])

    model_names = {
        search_path.get_model_override(name, config_dir).removeprefix("model="): name for name in space.models
    }
    task = SweepTask(data.absolute(), config, space.swept_keys, model_names, space.includes_training)
    split = task.split
    # If a job fails, this directory remains for inspection.
    jobs_directory = Path(tempfile.mkdtemp(prefix=_JOBS_DIRECTORY_PREFIX, dir=output_directory)).absolute()
    _run_jobs(space, task, jobs_directory)
    results = sorted(read_sweep_results(jobs_directory), key=lambda result: _convert_to_cost(result.value, metric))

    best_model = build_model(results[0].model, config["device"])
    best_model.trained_on |= {trial.stimulus.training_key for trial in split.validation}
    start_model = build_model(config["model"], config["device"])
    best_scores, start_scores = (
        split.score_model(model, metric, split.held_out) for model in (best_model, start_model)
    )
    source = SourceInfo(hash_dataset([trial.stimulus for trial in split.scorer.trials]))
    with outputs.stage(Manifest(source, TRAINED_JOB if task.includes_training else "swept")) as staging_directory:
        report_ranking(results, metric, staging_directory / _RANKING_NAME)
        ranking_path = output_directory / _RANKING_NAME
        log.info("%d settings on %d stimuli; all are in %s", len(results), len(split.validation), ranking_path)
        save_effects_figure(results, metric, average, staging_directory / _FIGURE_NAME, figures)
        report_held_out_test(best_scores, start_scores, metric, average, staging_directory / _HELD_OUT_NAME)
        write_model(best_model, staging_directory / _BEST_MODEL_NAME)
        provenance = {key: config[key] for key in _PROVENANCE_KEYS}
        provenance |= {"start": get_provenance(start_model), "best": get_provenance(best_model)}
        write_provenance(staging_directory / _PROVENANCE_NAME, provenance)
        # Reuse the name of the previous sweep's jobs directory, so that the new one replaces it.
        old_names = old_manifest.outputs if old_manifest else []
        jobs_name = next((name for name in old_names if name.startswith(_JOBS_DIRECTORY_PREFIX)), jobs_directory.name)
        jobs_directory.rename(staging_directory / jobs_name)
    log.info("Use the best settings with --model %s", best_directory)
    return split.unreadable_count


def _check_sweep_settings(space: SearchSpace) -> None:
    metric, train = space.start_config["metric"], space.start_config["train"]
    if metric not in METRICS:
        raise make_unknown_name_error("metric", metric, METRICS)
    if space.includes_training and (process_count := train["devices"] * train["nodes"]) > 1:
        raise InputError(
            f"each job of a sweep trains in one process, but train.devices * train.nodes is {process_count}; "
            "distribute the jobs with a launcher instead"
        )
    if train["folds"]:
        raise InputError("train.folds is for `avsal train`; a sweep tests its best config on the fraction `holdout`")


def _list_input_files(space: SearchSpace) -> list[Path]:
    """List the model files that any job reads. Composing the jobs also reports config errors before any job runs."""
    paths = list_model_files(space.start_request.model_name, space.start_config)
    for request in map(space.start_request.with_overrides, space.list_covering_overrides()):
        paths += list_model_files(request.model_name, request.compose(SWEEP_KEYS))
    return paths


def _convert_to_cost(objective: float, metric: str) -> float:
    """Return a sort key for which lower is better, and NaN is worst."""
    if math.isnan(objective):
        return math.inf
    return -objective if METRICS[metric].higher_is_better else objective


def _run_jobs(space: SearchSpace, task: SweepTask, jobs_directory: Path) -> None:
    uses_optuna = "optuna" in space.sweeper_config._target_
    with search_path.isolate_hydra() as hydra, _suppress_optuna_logging() if uses_optuna else nullcontext():
        arguments = [
            *_list_task_overrides(space, list(task.model_names)),
            *(_list_optuna_overrides(space) if uses_optuna else []),
            *_DEFAULT_HYDRA_OVERRIDES,
            *space.hydra_overrides,
            f"hydra.sweep.dir={search_path.quote_override_value(str(jobs_directory))}",
        ]
        config_search_path = hydra.config_loader.get_search_path()
        hydra.config_loader = JobConfigLoader(config_search_path, space.start_request.overrides, space.swept_keys)
        hydra.multirun(search_path.ROOT_CONFIG, task, arguments, with_log_configuration=False)


def _list_task_overrides(space: SearchSpace, model_options: list[str]) -> list[str]:
    """List the multirun's group choices, fixed values and swept values."""
    arguments = (
        replace(space.start_request, model=None) if model_options else space.start_request
    ).get_group_overrides()
    if model_options:
        arguments.append(f"model={','.join(model_options)}")
    fixed = [parse_override(override) for override in space.start_request.overrides]
    fixed_values = [override for override in fixed if override.key_or_group not in search_path.GROUPS]
    # A deleted key may be missing from the multirun's own config, so only `JobConfigLoader` applies deletions.
    overrides = [override for override in (*fixed_values, *space.swept_overrides) if not override.is_delete()]
    return arguments + [format_override(override) for override in overrides]


def _list_optuna_overrides(space: SearchSpace) -> list[str]:
    direction = "maximize" if METRICS[space.start_config["metric"]].higher_is_better else "minimize"
    overrides = [f"hydra.sweeper.direction={direction}"]
    if "hydra/sweeper=optuna" in space.hydra_overrides:  # An experiment that selects Optuna keeps its own `n_jobs`.
        overrides.append("hydra.sweeper.n_jobs=1")  # Each trial is then sampled given all earlier results.
    if space.sweeper_config.sampler.get("seed", 0) is None:
        overrides.append(f"hydra.sweeper.sampler.seed={space.start_config['seed']}")
    return overrides


@contextmanager
def _suppress_optuna_logging() -> Iterator[None]:
    """Set Optuna's process-wide verbosity to WARNING, and restore it on exit."""
    import optuna

    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(previous_verbosity)
