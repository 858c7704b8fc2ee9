"""`vp.samplers`, against samplers that are written out in tests/support/written_samplers.py."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from written_samplers import SD, TABLE, ddim, dpm_multistep, edm, euler, flow, karras

import vpsde_jax as vp

LINEAR, EDM, FLOW = vp.Linear(), vp.EDM(), vp.RectifiedFlow()
COSINE = vp.from_diffusers({"_class_name": "DDIMScheduler", "beta_schedule": "squaredcos_cap_v2"})
DATA = vp.Mixture([1, 2], [[-0.5, 0.2], [0.4, 0.0]], [0.05 * np.eye(2)] * 2)


@pytest.mark.parametrize(
    ("reference", "steps", "written_out", "schedule"),
    [
        (vp.samplers.ddim, 7, ddim(), TABLE),
        (partial(vp.samplers.ddim, eta=0.5, seed=0), 7, ddim(eta=0.5), TABLE),
        (vp.samplers.ddim, vp.time_grid(FLOW, 7, t_max=1.0, shift=3), flow(), FLOW),
        (vp.samplers.dpmpp_2m, 7, dpm_multistep(), SD),
        (vp.samplers.heun, 7, edm(), EDM),
        (vp.samplers.heun, karras(7), edm(), EDM),
        (partial(vp.samplers.euler_maruyama, seed=0), 7, euler(end=0), LINEAR),
    ],
)
def test_a_reference_is_the_method_that_it_names(reference, steps, written_out, schedule, rng):
    model = vp.verify.ExactModel(schedule, DATA, float(schedule.t_max), 0.0)
    x = rng.normal(size=(50, 2)) * float(schedule.sigma(schedule.t_max))
    assert_allclose(reference(model, x, steps), written_out(model, x, 7), atol=1e-4)


@pytest.mark.parametrize(
    "schedule",
    [COSINE, vp.Unscaled(COSINE), vp.VE(), FLOW],
    ids=lambda s: repr(s)[:9],
)
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ddim", "It is DDIM. It has order 1"),
        ("dpmpp_2m", "It is DPM-Solver++(2M). It has order 2"),
        ("heun", "It is EDM's Heun. It has order 2"),
        ("euler_maruyama", "those of Euler–Maruyama. It has order 1"),
    ],
)
def test_a_reference_passes_under_its_own_name(name, words, schedule):
    report = vp.verify.sampler(getattr(vp.samplers, name), schedule, steps=[7, 30], paths=64)
    assert report.passed and words in report.message, report


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": [999, 499, 0]}, r"t = \(k \+ 1\)/N"),
        ({"steps": [1.0, 0.2, 0.5, 0.0]}, "sorted times"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 4, "eta": 2}, "eta"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        vp.samplers.ddim(vp.verify.ExactModel(TABLE, DATA, 1.0, 0.0), np.ones((1, 2)), **options)
