"""What runs a case: the runtimes, each in a worker process, and the NumPy oracle."""
