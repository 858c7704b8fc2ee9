"""Standard normals addressed by key, draw number and coordinate."""
