"""`verify.scheduler` and `vpsde audit`, on diffusers' own classes."""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from command_line import as_json, refusal

import vpsde_jax as vp
from vpsde_jax.verify._schedulers.audit import _judge_methods
from vpsde_jax.verify._schedulers.pipeline import Pipeline, _BrownianNoise

SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
TRAILING = SD | {"timestep_spacing": "trailing"}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
LADDER = {"use_karras_sigmas": True, "sigma_min": 0.002, "sigma_max": 80.0}

pytestmark = pytest.mark.filterwarnings("ignore")  # Those of torch and diffusers.


@pytest.fixture
def diffusers():
    pytest.importorskip("torch")
    return pytest.importorskip("diffusers")


def method_verdicts(scheduler):
    """Without the verdict on the loop, which takes far longer."""
    pipeline = Pipeline(scheduler, [])
    outcomes = _judge_methods(pipeline, {4: pipeline.prepared(4)})
    return {name: outcome.verdict for name, outcome in outcomes}


def write_config(folder, **config):
    (folder / "scheduler_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DDPM", {}),
        ("DDIM", SD | {"steps_offset": 1, "set_alpha_to_one": False}),
        ("DPMSolverMultistep", SD | {"use_karras_sigmas": True, "prediction_type": "sample"}),
        ("UniPCMultistep", FLOW),
        ("KDPM2Discrete", {"prediction_type": "v_prediction"}),
        ("LCM", {}),
        ("EDMEuler", {}),
        ("FlowMatchEulerDiscrete", {"use_dynamic_shifting": True}),
        ("DDIMInverse", {}),
        ("FlowMatchEulerDiscrete", {"shift": 9.0}),
        ("FlowMatchEulerDiscrete", {"shift_terminal": 0.1, "use_dynamic_shifting": True}),
        ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}),
        ("FlowMatchEulerDiscrete", LADDER),
        ("DDPM", {"variance_type": "learned"}),
        ("UnCLIP", {"variance_type": "learned_range"}),
        ("DPMSolverMultistep", {"variance_type": "learned_range"}),
        ("CosineDPMSolverMultistep", {}),
    ],
)
def test_right_schedulers_pass(diffusers, name, config):
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(config)
    vp.verify.scheduler(scheduler, steps=4).assert_passed()


def test_the_callers_scheduler_and_generator_are_unchanged(diffusers):
    import torch

    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    scheduler.set_timesteps(3)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert vp.verify.scheduler(scheduler, steps=4)
    assert (len(scheduler.timesteps), scheduler.step_index) == (3, None)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_subclass_whose_first_timestep_repeats_starts_at_the_first(diffusers):
    class Empty(diffusers.UniPCMultistepScheduler):
        pass

    scheduler = Empty(flow_shift=16.0, **FLOW)
    scheduler.set_timesteps(100)
    assert scheduler.timesteps[0] == scheduler.timesteps[1]
    vp.verify.scheduler(scheduler, steps=100).assert_passed()


def test_a_wrong_start_fails(diffusers):
    class Squared(diffusers.EulerDiscreteScheduler):
        @property
        def init_noise_sigma(self):
            return super().init_noise_sigma ** 2

    ddim = diffusers.DDIMScheduler(**SD)
    ddim.init_noise_sigma = 14.6
    for scheduler, stds in [(Squared(**SD), "213.6, .* 14.65"), (ddim, "14.6, .* 1$")]:
        report = vp.verify.scheduler(scheduler, steps=4)
        assert (report.verdict, report.cause) == ("fail", "start")
        assert re.search(stds, report.diagnosis)


@pytest.mark.parametrize("steps", [None, 4])
def test_a_crash_is_a_verdict_that_quotes_it(diffusers, steps):
    # It draws noise for the variance's channels too.
    scheduler = diffusers.SASolverScheduler(variance_type="learned_range")
    report = vp.verify.scheduler(scheduler, steps=steps)
    assert (report.verdict, report.cause) == ("fail", "step")
    assert "RuntimeError('The size of tensor" in report.diagnosis
    assert "sample(" not in str(report)


def test_each_part_and_the_ignored_fields_have_a_line(diffusers):
    config = LADDER | {"timestep_type": "continuous", "prediction_type": "v_prediction"}
    scheduler = diffusers.EulerDiscreteScheduler.from_config(config | {"snr_shift_scale": 3})
    report = vp.verify.scheduler(scheduler, steps=4)
    report.assert_passed()
    assert [note.partition(".")[0] for note in report.notes[:5]] == [
        "step: pass",
        "init_noise_sigma: pass",
        "add_noise: pass",
        "get_velocity: fail, but not counted, as no pipeline calls it on EDM",
        "Fields that EulerDiscreteScheduler ignores: snr_shift_scale",
    ]


def test_the_stand_in_for_the_brownian_tree_has_its_law(diffusers):
    import torch

    torch.manual_seed(0)
    noise = _BrownianNoise((2**16,))
    draws = torch.stack([noise(5.0, 4.0), noise(5.0, 1.0), noise(1.0, 0.5)])
    # The covariance is the overlap of two intervals, over the root of their lengths' product.
    right = [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(np.cov(draws.numpy()), right, atol=0.035)


def test_a_ladder_above_one_turns_a_flow_class_into_edm():
    config = LADDER | {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    assert repr(vp.from_diffusers(config)) == "EDM(sigma_max=80.0)"
    for change in ({"sigma_max": 1.0}, {"use_karras_sigmas": False}):
        assert isinstance(vp.from_diffusers(config | change), vp.RectifiedFlow)


def test_wrong_formulas_fail(diffusers):
    class Swapped(diffusers.DDIMScheduler):
        def get_velocity(self, sample, noise, timesteps):
            return super().get_velocity(noise, sample, timesteps)

    class Reversed(diffusers.FlowMatchEulerDiscreteScheduler):
        def scale_noise(self, sample, timestep, noise):
            return super().scale_noise(noise, timestep, sample)

    assert vp.verify.scheduler(Swapped(), steps=4).message.startswith("Swapped.get_velocity")
    assert "gives 1·x₀ + 0·ε" in vp.verify.scheduler(Reversed(), steps=4).diagnosis


@pytest.mark.parametrize(("factor", "verdict"), [(0.97, "fail"), (1.015, "pass"), (1.03, "fail")])
def test_the_start_may_be_two_percent_off(diffusers, factor, verdict):
    scheduler = diffusers.DPMSolverMultistepScheduler()
    scheduler.init_noise_sigma = factor
    assert method_verdicts(scheduler)["init_noise_sigma"] == verdict


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.0005, "pass"), (1.0015, "fail"), (0.9985, "fail"), (None, "fail")]
)
def test_a_formula_must_not_raise_or_be_off_beyond_rounding(diffusers, factor, verdict):
    class Scaled(diffusers.FlowMatchEulerDiscreteScheduler):
        def scale_noise(self, sample, timestep, noise):
            return super().scale_noise(sample, timestep, noise) * factor

    assert method_verdicts(Scaled())["scale_noise"] == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0.5, "pass"), (-0.5, "pass"), (1, "fail")])
def test_a_tables_timestep_may_be_rounded_but_not_off_by_one(diffusers, offset, verdict):
    log_alpha_bar = np.log1p(-np.linspace(1e-4, 0.02, 1000)).cumsum()

    class Shifted(diffusers.DPMSolverMultistepScheduler):
        def add_noise(self, x0, noise, timesteps):
            alpha_bar = np.exp(np.interp(timesteps.item() + offset, range(1000), log_alpha_bar))
            return alpha_bar**0.5 * x0 + (1 - alpha_bar) ** 0.5 * noise

    assert method_verdicts(Shifted())["add_noise"] == verdict


def test_a_velocity_on_a_grid_has_its_sign(diffusers):
    class Right(diffusers.EulerDiscreteScheduler):
        def get_velocity(self, x0, noise, timesteps):
            alpha_bar = self.alphas_cumprod[int(timesteps)]
            return alpha_bar**0.5 * noise - (1 - alpha_bar) ** 0.5 * x0

    assert method_verdicts(Right(prediction_type="v_prediction"))["get_velocity"] == "pass"
    assert "get_velocity" not in method_verdicts(Right())


def test_what_cannot_be_audited_is_refused(diffusers):
    with pytest.raises(ValueError, match="inpaints"):
        vp.verify.scheduler(diffusers.RePaintScheduler())
    with pytest.raises(ValueError, match="scheduler object"):
        vp.verify.scheduler("ddim")
    with pytest.raises(ValueError, match="LCMScheduler refuses .*original_steps"):
        vp.verify.scheduler(diffusers.LCMScheduler(original_inference_steps=2), steps=4)


def test_the_command_audits_a_folder_and_draws_the_trace(diffusers, tmp_path):
    source = write_config(tmp_path, _class_name="DDIMScheduler", **TRAILING)
    report = as_json(f"audit {source} --steps 20,30 --plot {tmp_path / 'trace.svg'}", 1)
    assert [row["steps"] for row in report["rows"]] == [20, 30]
    assert "names index 932, but its state is at index 933" in report["diagnosis"]
    assert "which names 932" in (tmp_path / "trace.svg").read_text()
    plt.close("all")
    assert "no _class_name" in refusal(f"audit {write_config(tmp_path, **SD)}")


def test_without_torch_the_command_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[audit]" in refusal(f"audit {write_config(tmp_path, _class_name='DDIMScheduler')}")


def test_no_module_imports_torch_or_diffusers_as_it_loads():
    sources = [path.read_text(encoding="utf-8") for path in Path(vp.__file__).parent.rglob("*.py")]
    assert sources
    assert not re.search(r"^(import|from) (torch|diffusers)\b", "\n".join(sources), re.MULTILINE)
