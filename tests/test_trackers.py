"""The trackers of `report_to`, on mocks of their packages and on local folders."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import get_args
from unittest.mock import MagicMock

import pytest
from transformers.integrations import integration_utils

from burnish import BurnishError, SFTConfig, SFTTrainer
from burnish.config.training import Tracker

import runs
import tiny

MODULES = {
    "wandb": ["wandb", "wandb.sdk.lib.config_util"],
    "azure_ml": ["azureml", "azureml.core", "azureml.core.run"],
    "dagshub": ["dagshub", "dagshub.upload", "mlflow"],
    "dvclive": ["dvclive", "dvclive.plots", "dvclive.utils"],
    "flyte": ["flytekit", "flytekitplugins", "flytekitplugins.deck", "flytekitplugins.deck.renderer"],
    "neptune": ["neptune", "neptune.internal.utils", "neptune.exceptions", "neptune.utils"],
}
ROWS = tiny.completion_rows(2)


def make(model, folder, **settings):
    return SFTTrainer(model, SFTConfig(**tiny.settings(folder, **{"max_steps": 1} | settings)), train_dataset=ROWS)


def mock_tracker(name, monkeypatch):
    package = MagicMock(run=None, __spec__=ModuleSpec(name, None), __version__="9.0.0")

    def init(**options):
        package.run = MagicMock(finish=package.finish)
        return package.run

    package.init.side_effect, package.Live = init, type("Live", (), {"__new__": lambda cls: package.live})
    package.utils.validation.configure_mock(MAX_PARAM_VAL_LENGTH=500, MAX_PARAMS_TAGS_PER_BATCH=100)
    package.context_vars.current_space_id.get.side_effect = lambda: package.init.call_args.kwargs["space_id"]
    for part in ("set_model_graph", "log_parameters", "log_metrics"):
        setattr(package.start(), f"__internal_api__{part}__", package.comet)
    modules, find_spec = MODULES.get(name, [name]), importlib.util.find_spec
    for module in modules:
        monkeypatch.setitem(sys.modules, module, package)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *args: name in modules or find_spec(name, *args))
    for flag in ("_has_neptune", "_is_comet_installed", "_is_comet_recent_enough"):
        monkeypatch.setattr(integration_utils, flag, True, raising=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "owner/repository.mlflow")
    return package


def test_every_tracker_of_transformers_is_a_value_of_report_to():
    assert integration_utils.INTEGRATION_TO_CALLBACK.keys() <= set(get_args(Tracker))


@pytest.mark.filterwarnings("ignore:The NeptuneCallback")
@pytest.mark.parametrize(
    "name", tiny.quick(sorted({*get_args(Tracker)} - {"tensorboard", "kubeflow", "all"}), "wandb", "trackio", "mlflow")
)
def test_a_tracker_gets_the_run(name, llama, tmp_path, monkeypatch):
    package = mock_tracker(name, monkeypatch)
    trainer = make(llama, tmp_path, report_to=[name], project="mine", save_strategy="steps")
    trainer.train()
    calls = str(package.mock_calls)
    if name == "codecarbon":
        assert "EmissionsTracker().start()" in calls and "EmissionsTracker().stop()" in calls
    elif name == "flyte":
        package.current_context().checkpoint.save.assert_called_once_with(str(tmp_path / "checkpoint-1"))
    else:
        assert repr(tiny.logged(trainer)[0]) in calls
    if name in ("wandb", "trackio"):
        assert package.init.call_args.kwargs["project"] == "mine" and package.finish.call_count == 1


@pytest.mark.slow
def test_kubeflow_gets_the_progress_and_needs_its_job(llama, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBEFLOW_TRAINER_SERVER_URL", raising=False)
    with pytest.raises(BurnishError, match=r"cannot start.*KUBEFLOW_TRAINER_SERVER_URL"):
        make(llama, tmp_path, report_to="kubeflow").train()
    monkeypatch.setattr(integration_utils, "is_kubeflow_available", lambda: True)
    monkeypatch.setattr(integration_utils.KubeflowCallback, "_update_status", update := MagicMock())
    make(llama, tmp_path, report_to="kubeflow").train()
    assert [call.kwargs["progress_percent"] for call in update.mock_calls] == [0, 99, 100]


@pytest.mark.parametrize("space", [None, "me/live"])
def test_trackio_publishes_only_to_the_spaces_that_are_named(space, llama, tmp_path, monkeypatch):
    package = mock_tracker("trackio", monkeypatch)
    monkeypatch.setattr("burnish.trainers.saving.HubRepo", MagicMock())
    trainer = make(llama, tmp_path, report_to="trackio", trackio_space_id=space, trackio_bucket_id="me/logs")
    trainer.train()
    trainer.push_to_hub()
    assert package.init.call_args.kwargs.items() >= {"space_id": space, "bucket_id": "me/logs"}.items()
    assert package.freeze.call_count == bool(space) and not package.sync.called
    trainer.args.trackio_static_space_id = "me/kept"
    trainer.push_to_hub()
    assert [call.kwargs["space_id"] for call in package.sync.call_args_list] == ["me/kept"] * (space is None)


def test_a_missing_tracker_is_refused_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "flytekit", None)
    with pytest.raises(BurnishError, match="pip install flytekit"):
        make("./no-such-model", tmp_path, report_to="flyte")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft with lora", "topk saes"])
def test_mlflow_stores_the_settings_the_metrics_and_a_failure(name, tmp_path, monkeypatch):
    for variable in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(variable, "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "tuning")
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    trainer = runs.make(name, tmp_path / "a", report_to="mlflow", run_name="whole", hub_token="hf_secret")
    trainer.train()
    with pytest.raises(runs.Crash):
        runs.make(name, tmp_path / "b", callbacks=[runs.crash_after(1)], report_to="mlflow", run_name="cut").train()
    mlflow.flush_async_logging()
    found = {run.info.run_name: run for run in mlflow.search_runs(experiment_names=["tuning"], output_format="list")}
    assert {name: run.info.status for name, run in found.items()} == {"whole": "FINISHED", "cut": "FAILED"}
    history = mlflow.MlflowClient().get_metric_history(found["whole"].info.run_id, "loss")
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == tiny.logged(trainer)
    assert found["whole"].data.params["learning_rate"] == "0.003" and "hf_secret" not in str(found["whole"].data)
