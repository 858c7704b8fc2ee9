"""What every layer uses: checks on input, numerical idioms, compiling and formatting."""
