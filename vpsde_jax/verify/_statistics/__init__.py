"""From samples to a verdict, by tests of known false-alarm rate."""
