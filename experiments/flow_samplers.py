"""Three deterministic samplers, for any process. Each takes rising times, and steps down them.

They step y = x/α through the noise levels σ/α, where the flow is dy/dlevel = (y - x₀)/level.
"""

import numpy as np


def ddim(model, x, times):
    y, levels = unscaled(model, x, times)
    for now, then in zip(levels[:-1], levels[1:], strict=True):
        x0 = model.denoise(y, now)
        y = x0 + (y - x0) * then / now
    return scaled(model, y, times)


def dpm_solver_2m(model, x, times):
    y, levels = unscaled(model, x, times)
    last_x0 = last_level = None
    for now, then in zip(levels[:-1], levels[1:], strict=True):
        blend = x0 = model.denoise(y, now)
        if last_x0 is not None and then > 0:
            blend = x0 + (x0 - last_x0) * np.log(now / then) / np.log(last_level / now) / 2
        y, last_x0, last_level = blend + (y - blend) * then / now, x0, now
    return scaled(model, y, times)


def heun(model, x, times):
    y, levels = unscaled(model, x, times)
    for now, then in zip(levels[:-1], levels[1:], strict=True):
        slope = (y - model.denoise(y, now)) / now
        if then > 0:
            guess = y + (then - now) * slope
            slope = (slope + (guess - model.denoise(guess, then)) / then) / 2
        y = y + (then - now) * slope
    return scaled(model, y, times)


def unscaled(model, x, times):
    levels = np.exp(-np.asarray(model.schedule.log_snr(times), float) / 2)
    return x / float(model.schedule.alpha(times[-1])), levels[::-1]


def scaled(model, y, times):
    return y * float(model.schedule.alpha(times[0]))


# Each sampler, with its calls of the model in one step.
SAMPLERS = {"DDIM": (ddim, 1), "DPM-Solver++(2M)": (dpm_solver_2m, 1), "Heun": (heun, 2)}
