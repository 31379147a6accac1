"""Short Flax programs: run one with `python -m flax_examples.NAME`."""
