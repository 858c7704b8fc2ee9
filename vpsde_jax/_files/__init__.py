"""Files of samples and of stored runs."""
