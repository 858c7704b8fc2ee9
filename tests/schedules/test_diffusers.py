import json
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args, get_type_hints

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from vpsde_jax import from_diffusers
from vpsde_jax._schedules.diffusers_classes import CLASSES
from vpsde_jax._schedules.diffusers_config import MAX_FILE_BYTES

RECORDING = json.loads((Path(__file__).parents[1] / "data" / "diffusers_tables.json").read_bytes())

LATENT_FIELDS = {
    "num_train_timesteps": 1000,
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
}
LATENT = {"_class_name": "DDIMScheduler", **LATENT_FIELDS}
LATENT_TEXT = json.dumps(LATENT, indent=2)
LATENT_TABLE = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)
RESCALED = {"rescale_betas_zero_snr": True}


def table(source):
    return from_diffusers(source).alphas_cumprod


def assert_is_latent(source):
    assert_allclose(table(source), LATENT_TABLE, rtol=1e-12)


def scheduler_object(name, config, bases=(), **attributes):
    return type(name, bases, {"config": MappingProxyType(config), **attributes})()


@pytest.mark.parametrize("case", RECORDING["cases"])
def test_every_class_gives_the_table_that_diffusers_builds(case):
    for name in case["classes"]:
        config = {"_class_name": name, **case["config"]}
        if case["alphas_cumprod"] is None:
            with pytest.raises(ValueError, match=f"beta_schedule .* {name} has"):
                from_diffusers(config)
            continue
        indices = [int(index) for index in case["alphas_cumprod"]]
        expected = np.array(list(case["alphas_cumprod"].values()))
        assert indices[-2] == indices[-1] - 1
        expected[-1] = min(expected[-2:])
        actual = table(config)
        assert len(actual) == indices[-1] + 1, name
        # Rescaling subtracts nearly equal float32 roots, which costs diffusers digits near the end.
        cancellation = 1e-10 if "rescale_betas_zero_snr" in config else 0
        assert_allclose(actual[indices], expected, rtol=5e-5, atol=cancellation, err_msg=name)
        assert_allclose(1 - actual[indices], 1 - expected, rtol=1e-3, atol=3e-7, err_msg=name)


def test_the_recording_and_the_table_list_the_same_classes():
    recorded = {name for case in RECORDING["cases"] for name in case["classes"]}
    assert recorded | set(RECORDING["classes_without_table"]) == set(CLASSES)


@pytest.mark.parametrize(
    ("fields", "index", "expected"),
    [
        ({}, 499, 0.0785872),
        ({}, 500, 0.0777967),
        ({}, 999, 4.03583e-5),
        (LATENT_FIELDS, 500, 0.2763327),
        (LATENT_FIELDS | {"beta_schedule": "linear"}, 500, 0.1607716),
        ({"beta_schedule": "squaredcos_cap_v2"}, 0, 0.999958716),
        ({"beta_schedule": "squaredcos_cap_v2"}, 999, 2.42877e-9),
    ],
)
def test_known_values(fields, index, expected):
    assert_allclose(table({"_class_name": "DDPMScheduler", **fields})[index], expected, rtol=2e-6)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("DDIMScheduler", 0),
        ("CogVideoXDDIMScheduler", 0),
        ("EulerDiscreteScheduler", 2**-24),
        ("PNDMScheduler", LATENT_TABLE[-1]),
    ],
)
def test_where_a_rescaled_table_ends(name, end):
    schedule = from_diffusers(LATENT | RESCALED | {"_class_name": name})
    assert_allclose(schedule.alphas_cumprod[-1], end, rtol=1e-12)
    assert_allclose(np.cumprod(1 - schedule.betas), schedule.alphas_cumprod, rtol=1e-9)


def test_a_rescaled_end_never_rises_above_the_entry_before_it():
    roots = np.sqrt(np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)))
    theirs = ((roots - roots[-1]) * roots[0] / (roots[0] - roots[-1])) ** 2
    theirs[-1] = 2**-24
    name = "EulerDiscreteScheduler"
    scheduler = scheduler_object(name, RESCALED, alphas_cumprod=theirs.astype(np.float32))
    for source in (RESCALED | {"_class_name": name}, scheduler):
        assert_allclose(table(source), [*theirs[:-1], theirs[-2]], rtol=1e-9)


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_trained_betas_replace_the_other_fields(container):
    assert_allclose(table(LATENT | {"trained_betas": container([0.1, 0.5])}), [0.9, 0.45])


@pytest.mark.parametrize(
    "fields",
    [
        {"_class_name": "FlaxPNDMScheduler"},
        {"lambda_min_clipped": -np.inf, "note": {"beta_end": 1}},
        {"trained_betas": None, "rescale_betas_zero_snr": None, "use_flow_sigmas": False},
        {"num_train_timesteps": 1000.0},
        {"num_train_timesteps": np.int64(1000)},
        {"timestep_type": "continuous", "sigma_max": None},
        {"timestep_type": "discrete", "sigma_max": 14.6},
    ],
)
def test_ordinary_oddities_change_nothing(fields):
    assert_is_latent(LATENT | fields)


def test_a_config_without_a_class_is_read_if_it_leaves_nothing_to_one():
    assert_is_latent(LATENT_FIELDS)
    assert_allclose(table({"trained_betas": [0.1, 0.5]}), [0.9, 0.45])
    cosine = {"beta_schedule": "squaredcos_cap_v2", "num_train_timesteps": 10}
    assert_array_equal(table(cosine), table(cosine | {"_class_name": "DDPMScheduler"}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "not a scheduler config"),
        ({"beta_schedule": "linear", "beta_start": 0.1}, "no num_train_timesteps, beta_end"),
        (LATENT_FIELDS | RESCALED, "Add _class_name"),
        (LATENT_FIELDS | {"snr_shift_scale": 3.0}, "Add _class_name"),
    ],
)
def test_a_config_without_a_class_gets_no_defaults(config, message):
    with pytest.raises(ValueError, match=message):
        from_diffusers(config)


@pytest.mark.parametrize("case", RECORDING["noising"], ids=lambda case: case["class"])
def test_a_process_adds_the_noise_that_diffusers_adds(case, x64):
    schedule = from_diffusers({"_class_name": case["class"], **case["config"]})
    assert_allclose(max(case["t"]), schedule.t_max, rtol=2e-3)
    t = np.minimum(case["t"], schedule.t_max)
    assert_allclose(schedule.alpha(t), case["alpha"], atol=1e-6)
    assert_allclose(schedule.sigma(t), case["sigma"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("PiflowScheduler", {}, "RectifiedFlow()"),
        ("LTXEulerAncestralRFScheduler", {}, "RectifiedFlow()"),
        ("HeliosScheduler", {"stages": 1}, "RectifiedFlow()"),
        ("SASolverScheduler", {"prediction_type": "flow_prediction"}, "RectifiedFlow()"),
        ("KarrasVeScheduler", {}, "VE(sigma_min=0.02, sigma_max=100.0)"),
        ("FlaxScoreSdeVeScheduler", {"sigma_max": 380}, "VE(sigma_min=0.01, sigma_max=380.0)"),
        ("ScoreSdeVpScheduler", {"beta_max": 9}, "Linear(beta_min=0.1, beta_max=9.0, t_max=1.0)"),
    ],
)
def test_processes_from_dicts_and_objects(name, fields, expected):
    assert repr(from_diffusers({"_class_name": name, **fields})) == expected
    assert repr(from_diffusers(scheduler_object(name, fields))) == expected


def test_a_flow_objects_unused_table_is_ignored_but_vouches_for_no_subclass():
    config, name = {"use_flow_sigmas": True}, "UniPCMultistepScheduler"
    scheduler = scheduler_object(name, config, alphas_cumprod=LATENT_TABLE)
    assert repr(from_diffusers(scheduler)) == "RectifiedFlow()"
    with pytest.raises(ValueError, match="Custom is a subclass"):
        from_diffusers(scheduler_object("Custom", config, (type(scheduler),)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"_class_name": "FlowMatchLCMScheduler", "invert_sigmas": True}, "the other way"),
        ({"_class_name": "MiniMaxH3Scheduler"}, "the other way"),
        ({"_class_name": "RFD4ProteinaScheduler"}, "the other way"),
        ({"_class_name": "HeliosDMDScheduler"}, "stages is 3"),
        ({"_class_name": "AmusedScheduler"}, "discrete tokens"),
        ({"_class_name": "SCMScheduler"}, "FromAlphaBar"),
        ({"_class_name": "EDMEulerScheduler", "sigma_max": "80"}, "sigma_max is '80'"),
        ({"_class_name": "ScoreSdeVeScheduler", "sigma_min": 2000}, "below sigma_max"),
        ({"_class_name": "Custom", "use_flow_sigmas": True}, "not a scheduler class"),
        ({"_class_name": "MyFlowScheduler"}, "suggests flow matching"),
        ({"_class_name": "UNet2DModel"}, "'UNet2DModel' is not a scheduler class"),
        ({"_class_name": "StableDiffusionPipeline"}, "model_index.json"),
        ({"_class_name": ["custom", "Scheduler"]}, "_class_name is ['custom'"),
        ({"Beta_End": 0.02}, "Rename it to 'beta_end'"),
        ({"rescaleBetasZeroSnr": True}, "Rename it to 'rescale_betas_zero_snr'"),
        ({"beta_schedule": "cosine"}, "linear, scaled_linear, squaredcos_cap_v2"),
        ({"beta_schedule": ["linear"]}, "beta_schedule is ['linear']"),
        ({"beta_start": "0.00085"}, "beta_start is '0.00085'"),
        ({"beta_start": -0.1}, "beta_start is -0.1"),
        ({"beta_end": 20}, "beta_end is 20"),
        ({"beta_end": None}, "beta_end is None"),
        ({"beta_end": np.nan}, "beta_end is nan"),
        ({"num_train_timesteps": 0}, "num_train_timesteps is 0"),
        ({"num_train_timesteps": 10.5}, "whole number"),
        ({"num_train_timesteps": True}, "whole number"),
        ({"num_train_timesteps": 10**12}, "from 1 to 1,000,000"),
        ({"rescale_betas_zero_snr": "false"}, "true or false"),
        (RESCALED | {"num_train_timesteps": 1}, "at least two steps"),
        ({"trained_betas": []}, "trained_betas is []"),
        ({"trained_betas": "betas.npy"}, "trained_betas is 'betas.npy'"),
        ({"trained_betas": [0.1, "0.2"]}, "trained_betas[1] is '0.2'"),
        ({"trained_betas": [0.1, 0.2, -0.3]}, "trained_betas[2] is -0.3"),
        ({"trained_betas": np.zeros(1_000_001)}, "1 to 1,000,000 numbers"),
        ({"_class_name": "CogVideoXDPMScheduler", "snr_shift_scale": 0}, "snr_shift_scale is 0"),
    ],
)
def test_refusals_name_their_cause(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_diffusers(LATENT | fields)


def test_a_file_its_folder_and_the_models_folder_are_all_read(tmp_path):
    file = tmp_path / "scheduler" / "scheduler_config.json"
    file.parent.mkdir()
    file.write_text(LATENT_TEXT, encoding="utf-8")
    for source in (file, str(file), file.parent, tmp_path):
        assert_is_latent(source)


def test_missing_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="Nothing is downloaded"):
        from_diffusers(tmp_path / "owner" / "model")
    with pytest.raises(FileNotFoundError, match="holds neither"):
        from_diffusers(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = json.dumps(LATENT | {"lambda_min_clipped": -np.inf}, indent="\t")
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert_is_latent(tmp_path / "config.json")


BROKEN_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "merge conflict": b'{\n<<<<<<< HEAD\n"beta_end": 0.1\n=======\n"beta_end": 0.2\n>>>>>>> b\n}',
    "empty": b" \n",
    "web page": b"<!doctype html>\n<html></html>",
    "not valid JSON.*line 3": LATENT_TEXT.replace("1000", "1 000").encode(),
    "not a scheduler config: it has no": b'{"name": "left-pad", "version": "1.0.0"}',
    "list of betas": b"[0.1, 0.2]",
    "is an image": b"\x89PNG binary",
    "saved as UTF-8": b"\x93\xa7\xff\x01",
    "not (readable as|valid) JSON": b"[" * 100_000,
}


@pytest.mark.parametrize("message", BROKEN_FILES)
def test_broken_files_are_refused_with_their_path_and_cause(tmp_path, message):
    (tmp_path / "config.json").write_bytes(BROKEN_FILES[message])
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        from_diffusers(tmp_path / "config.json")


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        from_diffusers(tmp_path / "weights")


def test_an_objects_own_class_overrides_what_its_config_inherited():
    assert_is_latent(scheduler_object("PNDMScheduler", LATENT | RESCALED))


def test_a_subclass_is_read_only_if_its_table_matches_its_config():
    bases = (type("DDIMScheduler", (), {}),)
    rounded = LATENT_TABLE.astype(np.float32)
    assert_is_latent(scheduler_object("Custom", LATENT, bases, alphas_cumprod=rounded))
    for changed in (rounded**2, rounded[:-1], rounded.astype(np.float16)):
        with pytest.raises(ValueError, match=r"Custom's alphas_cumprod.*from_alphas_cumprod"):
            from_diffusers(scheduler_object("Custom", LATENT, bases, alphas_cumprod=changed))
    with pytest.raises(ValueError, match="'Custom' is not a scheduler class"):
        from_diffusers(scheduler_object("Custom", LATENT, bases))


def test_an_array_is_pointed_to_discrete():
    with pytest.raises(TypeError, match=r"Discrete\(betas\)"):
        from_diffusers(np.array([0.1, 0.2]))


def test_a_type_checker_is_told_of_the_table():
    """The manual reads `alphas_cumprod` off the result. Running mypy itself would take too long."""
    returned = get_type_hints(from_diffusers)["return"]
    for kind in get_args(returned) or [returned]:
        assert kind is Any or hasattr(kind, "alphas_cumprod")
