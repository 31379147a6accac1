"""Notices a clone that Python imports in the place of an installed package with kernels."""

import sys
import warnings
from pathlib import Path


def _has_kernels(package: Path) -> bool:
    # An editable install leaves only the kernels there, and lends them to the clone.
    return (package / "__init__.py").is_file() and any(package.glob("_*_kernels.*"))


def warn_if_it_hides_an_install() -> None:
    imported = Path(__file__).parent
    installed = next(filter(_has_kernels, (Path(entry, "jax_dcn") for entry in sys.path)), None)
    if installed and not _has_kernels(imported):
        warnings.warn(
            f"The clone at {imported.parent} hides the jax_dcn that is installed in "
            f"{installed.parent}, and so its compiled kernels. Start Python in another folder, or "
            "install with `pip install -e .`.",
            stacklevel=2,
        )
