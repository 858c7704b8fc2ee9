"""The exact laws, of a point and of a mixture, and the moments of samples."""
