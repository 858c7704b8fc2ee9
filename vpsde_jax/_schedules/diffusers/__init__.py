"""Schedules from the scheduler configs of Hugging Face diffusers."""
