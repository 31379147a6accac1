"""`python -m jax_dcn` says which implementation is in use on this machine, and why."""

from jax_dcn import backend_info

if __name__ == "__main__":
    print(backend_info())
