"""Benchmarks and the GPU check. Not part of the installed package."""
