"""The version of accelerate-vision, which pyproject.toml reads and every run records."""

VERSION = "0.4.0"
