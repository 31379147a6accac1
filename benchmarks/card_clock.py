"""Times functions by the card's own clock, whichever library launches their kernels."""

import collections
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

Kernels = dict[str, float]  # The microseconds that one call spends in each kernel, slowest first.
# Wider than any difference between the host's clock and the card's.
_MARGIN_SECONDS = 0.001


def kernel_times(functions: Mapping[str, Callable[[], Any]], calls: int) -> dict[str, Kernels]:
    """Each function must wait for its own work. On a CPU there are no kernels."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for name, function in functions.items():
                function()
                time.sleep(_MARGIN_SECONDS)
                with jax.profiler.TraceAnnotation(name):
                    time.sleep(_MARGIN_SECONDS)
                    for _ in range(calls):
                        function()
                    time.sleep(_MARGIN_SECONDS)
                time.sleep(_MARGIN_SECONDS)
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    spans: dict[str, tuple[float, float]] = {}
    launches = []
    for plane in planes:
        for line in plane.lines:
            if not plane.name.startswith("/device:GPU"):
                spans |= {
                    e.name: (e.start_ns, e.end_ns) for e in line.events if e.name in functions
                }
            elif line.name.startswith("Stream"):
                launches += [(e.start_ns, e.duration_ns, e.name) for e in line.events]

    def within(start: float, end: float) -> Kernels:
        times: Kernels = collections.defaultdict(float)
        for at, duration, name in launches:
            if start <= at < end:
                times[re.sub(r"^void |\w+::|[<(].*|_\d+$", "", name)[:28]] += duration / 1e3 / calls
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    return {name: within(*spans[name]) for name in functions}
