"""A simulated NVIDIA driver, under which the real TensorFlow creates GPUs. See README.md."""
