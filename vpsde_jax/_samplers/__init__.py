"""Judging anyone's sampler, from a table of its coefficients.

A usual sampler is linear in its start, in the model's x₀-predictions and in its own noise:

    state j = start[j]·x + Σᵢ weights[j, i]·prediction i + noise j

Two runs give those numbers, and the numbers give the exact mean and std of every state on Gaussian
data. A sampler passes if that law has the right limit, and if there is a reason to trust its steps.

Start at `verdict.judge`, which asks the questions in order. From the bottom up, the files are:

| File | Job |
|---|---|
| `outcome` | `Fault`, which a function named `check_…` raises, and the `Outcome` of a verdict |
| `host_mixture` | The data, in NumPy |
| `model` | The perfect model that a sampler is given, and the folder's vocabulary |
| `runner` | One run of a sampler, and the calls of the model that it makes |
| `table` | The coefficients, and their algebra |
| `reading` | Getting a table from runs |
| `exactness` | Is a table exact on one-point data? |
| `runs` | Which counts are run, and `Runs`, which keeps what each one shows |
| `method` | Are the steps exact, Euler's, or neither? |
| `mistakes` | Which mistake would explain a table? |
| `convergence` | Is the limit right, and what is the order? |
| `references` | The samplers in `vp.samplers`, and comparing one sampler with another |
| `verdict` | The questions in order, and the faults that no method excuses |
"""
