"""Many paths at once: the fused loop, its derivatives, and streamed moments."""
