"""Run anyone's sampler on an exact model, and measure it. Verdicts and studies build on this."""
