import dataclasses
import io
import itertools

import diffrax
import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
from matplotlib.colors import to_hex, to_rgb
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = "Linear(beta_min=0.1, beta_max=20.0, t_max=1.0)"
COUNTS = [20, 40, 80]
TIMES = np.array([0.1, 0.3, 0.5])
SAMPLES = oracles.exact_paths(np.random.default_rng(0), 50, [2.0, -1.0], TIMES)


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def euler():
    return vp.convergence.exact(vp.Linear(), diffrax.Euler(), COUNTS)


def scaled(study, factor):
    return dataclasses.replace(study, strong_error=factor * study.strong_error)


def legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def midpoint(model, x, steps):
    """On EDM, with two calls of the model in each step."""
    for now, then in itertools.pairwise(80 * np.linspace(1, 0, steps + 1) ** 7):
        half = (then - now) / 2
        x = x + 2 * half * model.noise(x + half * model.noise(x, now), now + half)
    return x


@pytest.mark.parametrize(
    ("schedules", "quantity", "scale"),
    [
        ([vp.Linear()], "beta", "log"),
        ([vp.EDM()], "beta", "linear"),
        ([vp.Linear(), vp.EDM()], "beta", "symlog"),
        ([vp.Linear()], "sigma", "linear"),
        ([vp.Linear(), vp.EDM()], "sigma", "log"),
    ],
)
def test_the_axis_has_a_place_for_every_curve(schedules, quantity, scale):
    named = {repr(schedule): schedule for schedule in schedules}
    assert vp.plot.schedules(named, quantity).get_yscale() == scale


def test_the_exact_moments_of_a_data_set_include_its_own():
    ax = vp.plot.moments(np.zeros((2, 1)), vp.RectifiedFlow(), [1.0, 5.0], [0.5])
    curves = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert_allclose(curves["exact mean"][[0, -1]], [3, 1.5], 1e-6)
    assert_allclose(curves["exact variance"][[0, -1]], [4, 1.25], 1e-6)


def test_a_schedules_curve_is_its_closed_form():
    t, alpha_bar = (
        vp.plot.schedules({"a": vp.Linear(0.1, oracles.beta(0.5), t_max=0.5)}).lines[0].get_data()
    )
    assert (t[0], t[-1]) == (0, 0.5)
    assert_allclose(alpha_bar, np.exp(-2 * oracles.gamma(t)), 1e-5)


def test_paths_and_moments_are_those_of_the_first_coordinate():
    ax = vp.plot.paths(SAMPLES, vp.Linear(), [2.0, -1.0], TIMES)
    assert_allclose([line.get_ydata() for line in ax.lines[:30]], SAMPLES[:30, :, 0])
    t, edge = ax.collections[0].get_paths()[0].vertices.T
    alpha = np.exp(-oracles.gamma(t))
    assert_allclose(abs(edge - 2 * alpha), 2 * np.sqrt(1 - alpha**2), atol=1e-5)
    assert ax.get_title() == f"{LINEAR}, to t = 0.5"

    ax = vp.plot.moments(SAMPLES, vp.Linear(), [2.0, -1.0], TIMES)
    curves = {line.get_label(): line.get_data() for line in ax.lines}
    assert_allclose(curves["sample mean"], [TIMES, SAMPLES[:, :, 0].mean(axis=0)])
    assert_allclose(curves["sample variance"], [TIMES, SAMPLES[:, :, 0].var(axis=0)])
    assert ax.get_title() == f"{LINEAR}, to t = 0.5"


def test_a_studys_curves_are_the_errors_of_a_recursion_by_hand(euler):
    grids = [np.linspace(0, 1, count + 1) for count in COUNTS]
    ax = vp.plot.convergence(euler)
    assert_allclose(ax.lines[0].get_xdata(), COUNTS)
    assert_allclose(ax.lines[0].get_ydata()[0], oracles.strong_error(oracles.euler, grids[0]), 1e-6)
    assert ax.get_title() == f"{LINEAR}, to t = 1"
    steps, errors = ax.lines[1].get_data()
    assert_allclose(errors[0] / errors[1], steps[1] / steps[0])
    assert legend_texts(ax)[1] == "slope of order 1"

    alpha = np.exp(-oracles.gamma(1))
    laws = np.array([oracles.scheme_law(oracles.euler, grid)[:, -1] for grid in grids])
    weak = abs(laws - [alpha, 1 - alpha**2]).sum(axis=1)
    line = vp.plot.cost([euler], [[0.1, 0.2, 0.5]], "weak").lines[0]
    assert_allclose(line.get_data(), [[0.1, 0.2, 0.5], weak], 1e-6)


def test_a_sampled_error_has_a_bar_over_all_that_its_intervals_allow(euler):
    intervals = {
        "mean_error": np.array([[-3.0, -1.0], [-1.0, 2.0], [1.0, 2.0]]),
        "variance_error": np.array([[4.0, 5.0], [1.0, 2.0], [-4.0, 1.0]]),
    }
    ax = vp.plot.convergence(dataclasses.replace(euler, intervals=intervals), "weak")
    bars = [[[20, 5], [20, 8]], [[40, 1], [40, 4]], [[80, 1], [80, 6]]]
    assert_allclose(ax.collections[0].get_segments(), bars)


def test_an_error_that_cannot_be_drawn_is_left_out_and_the_legend_says_so(euler):
    unstable = dataclasses.replace(euler, unstable=np.array([True, False, False]))
    ax = vp.plot.convergence([unstable, scaled(euler, 0)])
    assert np.isnan(ax.lines[0].get_ydata()).tolist() == [True, False, False]
    assert ["not drawn" in text for text in legend_texts(ax)[:2]] == [False, True]
    vp.plot.convergence(scaled(euler, 0)).figure.canvas.draw()


def test_a_sampler_is_drawn_against_its_model_calls(euler):
    study = vp.convergence.sampler(midpoint, vp.EDM(), [8, 16])
    ax = vp.plot.convergence(study)
    assert (ax.get_xlabel(), ax.get_title()) == ("model calls", "EDM(sigma_max=80.0), to t = 0")
    assert_allclose(ax.lines[0].get_data(), [[16, 32], study.strong_error])
    with pytest.raises(ValueError, match="separate Axes"):
        vp.plot.convergence([study, euler])

    order = dataclasses.replace(study.strong, value=np.nan, status="not measured")
    stochastic = dataclasses.replace(scaled(study, np.nan), strong=order)
    assert vp.plot.convergence([study, stochastic]).get_ylabel() == "weak error, in σ"
    with pytest.raises(ValueError, match='kind="weak"'):
        vp.plot.convergence(stochastic, "strong")


def test_a_trace_shows_a_known_error_in_the_signal():
    def too_strong(model, x, steps):
        for now, then in itertools.pairwise(np.linspace(80, 0, steps + 1)):
            x0 = model.x0(x, now)
            x = 1.05 * x0 + (x - x0) * then / now
        return x

    ax = vp.plot.trace(vp.verify.sampler(too_strong, vp.EDM(), steps=4))
    # Each step adds 5% of the point, and keeps 2/3 and then 1/2 of the earlier excess.
    excess = [0, 5, 5 + 10 / 3, 5 + (5 + 10 / 3) / 2]
    assert_allclose(ax.lines[0].get_data(), [[1, 2, 3, 4], excess], atol=0.01)
    assert_allclose(ax.lines[1].get_ydata(), 0, atol=0.01)
    assert ax.lines[2].get_xdata() == [2, 2]
    assert legend_texts(ax)[2] == "first wrong call, which names 60"
    assert ax.get_title() == "EDM(sigma_max=80.0), to t = 0"


def test_settings_that_differ_follow_the_solvers_names(euler):
    ax = vp.plot.convergence([euler, dataclasses.replace(euler, t=0.5)])
    assert ax.get_title() == LINEAR
    labels = [text.split(":")[0] for text in legend_texts(ax)[:2]]
    assert labels == ["Euler, to t = 1", "Euler, to t = 0.5"]


def test_labels_of_your_own_get_no_addition(euler):
    ax = vp.plot.convergence({"a": euler, "b": dataclasses.replace(euler, schedule=vp.Cosine())})
    assert [text.split(":")[0] for text in legend_texts(ax)[:2]] == ["a", "b"]


@pytest.mark.parametrize("draw", [vp.plot.convergence, vp.plot.schedules])
def test_a_label_has_one_style_in_all_panels(draw, euler):
    subject, styles = euler if draw is vp.plot.convergence else vp.Linear(), set()
    for ax, labels in zip(vp.plot.subplots(2), (["a", "b"], ["c", "b", "a"]), strict=True):
        draw(dict.fromkeys(labels, subject), ax=ax)
        curves = ax.lines[: len(labels)]
        styles |= {(line.get_label()[0], line.get_color(), line.get_marker()) for line in curves}
    assert len(styles) == len({colour for _, colour, _ in styles}) == 3


def test_labels_stay_text(euler):
    labels = ["_first", "$^{a$", "$5 or $6"]
    ax = vp.plot.convergence(dict.fromkeys(labels, euler))
    ax.axhline(0.1, label="mine")
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        vp.plot.legend(ax).figure.savefig(svg, format="svg")
    for label in [*labels, "mine"]:
        assert f">{label}" in svg.getvalue()


def test_styles_do_not_repeat_even_over_two_calls(euler):
    ax = vp.plot.convergence([euler] * 7)
    vp.plot.convergence([euler] * 7, ax=ax)
    curves = [line for line in ax.lines if line.get_label().startswith("Euler")]
    assert len({(to_hex(line.get_color()), line.get_marker()) for line in curves}) == 14
    assert legend_texts(ax).count("slope of order 1") == 1
    assert ax.get_title() == f"{LINEAR}, to t = 1"


def test_wide_ranges_get_logarithmic_axes():
    assert vp.plot.schedules({"a": vp.Linear(), "b": vp.EDM()}).get_xscale() == "symlog"
    assert vp.plot.schedules({"a": vp.Linear(), "b": vp.EDM(19)}).get_xscale() == "linear"
    scales = [vp.plot.moments([[0], [0]], vp.EDM(), 1.0, [t]).get_yscale() for t in (4.0, 5.0)]
    assert scales == ["linear", "symlog"]


def test_a_long_title_stays_in_the_figure():
    ax = vp.plot.schedules({"a": vp.Unscaled(vp.SubVP(vp.Linear(0.123456, 19.87654)))})
    ax.figure.canvas.draw()
    assert all(ax.figure.bbox.contains(*point) for point in ax.title.get_window_extent().corners())


@pytest.mark.parametrize("kind", ["studies", "schedules"])
def test_each_coincident_curve_shows_its_colour(kind, euler):
    if kind == "studies":
        ax = vp.plot.convergence([scaled(euler, factor) for factor in (1, 1, 1.001, 1)])
    else:
        ax = vp.plot.schedules(dict.fromkeys("abcd", vp.Linear()))
    ax.get_legend().remove()
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[..., :3] / 255
    for line in ax.lines[:4]:
        assert (abs(pixels - to_rgb(line.get_color())).max(axis=-1) < 0.05).sum() > 50


@pytest.mark.parametrize("steps", [[2, 3, 4], [200, 201, 202], [16, 32, 64], [64, 256, 1024]])
def test_log_axes_have_readable_ticks(steps, euler):
    errors = 3e-7 / np.array(steps)
    ax = vp.plot.convergence(dataclasses.replace(euler, steps=np.array(steps), strong_error=errors))
    ax.figure.canvas.draw()
    for index, axis in enumerate([ax.xaxis, ax.yaxis]):
        low, high = axis.get_view_interval()
        ticks = [t for t in axis.get_ticklabels() if low <= t.get_position()[index] <= high]
        assert len(ticks) >= 3
        read = [float(tick.get_text().replace("−", "-")) for tick in ticks]
        assert_allclose(read, [tick.get_position()[index] for tick in ticks])
        boxes = [tick.get_window_extent() for tick in ticks]
        assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))


@pytest.mark.parametrize("figure", ["ours", "plain", "constrained"])
def test_no_legend_covers_a_panel_or_leaves_the_figure(figure, euler):
    if figure == "ours":
        axes, curves = vp.plot.subplots(4), 20
    else:
        layout = None if figure == "plain" else figure
        axes, curves = plt.subplots(2, 2, figsize=(11, 9), layout=layout)[1].ravel(), 6
    vp.plot.convergence([scaled(euler, 2**n) for n in range(curves)], ax=axes[0])
    vp.plot.schedules({"linear": vp.Linear(), "a long name " * 9: vp.Linear()}, ax=axes[1])
    vp.plot.paths(SAMPLES, vp.Linear(), [2.0, -1.0], TIMES, axes[2])
    vp.plot.moments(SAMPLES, vp.Linear(), [2.0, -1.0], TIMES, axes[3])
    page = axes[0].figure
    page.canvas.draw()
    for ax in axes:
        box = ax.get_legend().get_window_extent()
        assert page.bbox.contains(*box.min) and page.bbox.contains(*box.max)
        assert not any(box.overlaps(other.bbox) for other in axes)
        assert not box.overlaps(ax.xaxis.label.get_window_extent())
        assert ax.bbox.height > 1.5 * page.dpi


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda study: vp.plot.convergence([]), "must be a Study"),
        (lambda study: vp.plot.convergence({"a": [study]}), "must be a Study"),
        (lambda study: vp.plot.convergence(study, "mean"), '"strong" or "weak"'),
        (lambda study: vp.plot.cost(study, [0.1, 0.2, 0.3]), "one array for each study"),
        (lambda study: vp.plot.schedules([vp.Linear()]), "map labels to schedules"),
        (lambda study: vp.plot.trace(study), "no trace"),
    ],
)
def test_bad_input_is_refused_before_a_figure_is_made(draw, message, euler):
    with pytest.raises(ValueError, match=message):
        draw(euler)
    assert not plt.get_fignums()
