"""Judge diffusers' own `add_noise` functions and samplers. Needs torch and diffusers.

Usage: python experiments/audit_diffusers.py
"""

import diffusers
import jax
import torch

import vpsde_jax as vp

STABLE_DIFFUSION = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}


def audit_add_noise(name, dtype):
    scheduler = getattr(diffusers, name)(**STABLE_DIFFUSION)

    def add_noise(x0, noise, t):
        return scheduler.add_noise(
            torch.tensor(x0, dtype=dtype), torch.tensor(noise, dtype=dtype), torch.tensor(t)
        )

    report = vp.verify.noising(add_noise, vp.from_diffusers(scheduler))
    print(f"| `{name}` | {dtype} | {report.verdict} | {report.diagnosis or ''} |")


def audit_sampler(name, steps, **options):
    scheduler = getattr(diffusers, name)(**STABLE_DIFFUSION, timestep_spacing="trailing", **options)

    def sample(model, x, steps):
        scheduler.set_timesteps(steps)
        x = torch.tensor(x)
        for t in scheduler.timesteps:
            x = scheduler.step(torch.tensor(model.noise(x, t)), t, x).prev_sample
        return x

    report = vp.verify.sampler(
        sample, vp.from_diffusers(scheduler), key=jax.random.key(0), steps=steps
    )
    errors = ", ".join(f"{row['mean_error']:.2g}" for row in report.rows)
    print(f"| `{name}` | {', '.join(map(str, steps))} | {report.verdict} | {errors} |")


if __name__ == "__main__":
    print(f"diffusers {diffusers.__version__}")
    print("\n| `add_noise` of | Type | Verdict | Diagnosis |\n|---|---|---|---|")
    audit_add_noise("DDPMScheduler", torch.float32)
    audit_add_noise("DDIMScheduler", torch.float32)
    audit_add_noise("DDPMScheduler", torch.bfloat16)
    audit_add_noise("DPMSolverMultistepScheduler", torch.float32)
    audit_add_noise("EulerDiscreteScheduler", torch.float32)
    print("\n| Sampler | Steps | Verdict | Error in σ |\n|---|---|---|---|")
    audit_sampler("DDIMScheduler", [250], clip_sample=False)
    audit_sampler("DDIMScheduler", [334], clip_sample=False)
    audit_sampler("DPMSolverMultistepScheduler", [25, 50, 250, 334])
