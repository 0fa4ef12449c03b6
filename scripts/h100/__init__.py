"""Compile the library's programs for an H100 with no device: ``python3 run.py h100``."""
