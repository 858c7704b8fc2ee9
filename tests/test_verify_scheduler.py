"""`verify.scheduler` and `vpsde audit`, on diffusers' own classes."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import vpsde_jax as vp
from vpsde_jax.cli import app

SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
TRAILING = SD | {"timestep_spacing": "trailing"}

pytestmark = pytest.mark.filterwarnings("ignore")  # Those of torch and diffusers.


@pytest.fixture
def diffusers():
    pytest.importorskip("torch")
    return pytest.importorskip("diffusers")


def write_config(folder, **config):
    (folder / "scheduler_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DDPM", {}),
        ("DDIM", SD | {"steps_offset": 1, "set_alpha_to_one": False}),
        ("DPMSolverMultistep", SD | {"use_karras_sigmas": True, "prediction_type": "sample"}),
        ("UniPCMultistep", {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}),
        ("KDPM2Discrete", {"prediction_type": "v_prediction"}),
        ("LCM", {}),
        ("EDMEuler", {}),
        ("FlowMatchEulerDiscrete", {"use_dynamic_shifting": True}),
        ("DDIMInverse", {}),
    ],
)
def test_right_schedulers_pass(diffusers, name, config):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**config)
    vp.verify.scheduler(scheduler, steps=[4, 20]).assert_passed()


def test_the_callers_scheduler_and_generator_are_unchanged(diffusers):
    import torch

    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    scheduler.set_timesteps(3)
    state = torch.get_rng_state()
    assert vp.verify.scheduler(scheduler, steps=4)
    assert (len(scheduler.timesteps), scheduler.step_index) == (3, None)
    assert torch.equal(torch.get_rng_state(), state)


def test_wrong_formulas_fail(diffusers):
    class Swapped(diffusers.DDIMScheduler):
        def get_velocity(self, sample, noise, timesteps):
            return super().get_velocity(noise, sample, timesteps)

    class Reversed(diffusers.FlowMatchEulerDiscreteScheduler):
        def scale_noise(self, sample, timestep, noise):
            return super().scale_noise(noise, timestep, sample)

    assert vp.verify.scheduler(Swapped(), steps=4).message.startswith("Swapped.get_velocity")
    assert "gives 1·x₀ + 0·ε" in vp.verify.scheduler(Reversed(), steps=4).diagnosis


def test_what_cannot_be_audited_is_refused(diffusers):
    with pytest.raises(ValueError, match="inpaints"):
        vp.verify.scheduler(diffusers.RePaintScheduler())
    with pytest.raises(ValueError, match="scheduler object"):
        vp.verify.scheduler("ddim")


def test_the_command_gives_the_verdict_as_its_status(diffusers, tmp_path):
    source = write_config(tmp_path, _class_name="DDIMScheduler", **TRAILING)
    assert CliRunner().invoke(app, ["audit", source, "--steps", "20,50"]).exit_code == 0
    result = CliRunner().invoke(app, ["audit", source, "--steps", "20,30", "--json"])
    assert result.exit_code == 1
    assert (
        "names index 932, but its state is at index 933" in json.loads(result.stdout)["diagnosis"]
    )
    assert CliRunner().invoke(app, ["audit", source, "--steps", "many"]).exit_code == 2


def test_without_torch_the_command_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(app, ["audit", write_config(tmp_path, _class_name="DDIMScheduler")])
    assert result.exit_code == 2
    assert "[audit]" in result.output


def test_nothing_else_imports_torch():
    code = "import sys, vpsde_jax.cli, vpsde_jax.verify; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
