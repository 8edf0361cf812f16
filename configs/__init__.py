"""The YAML presets of ImageGPT and of meta-learning, found by name."""
