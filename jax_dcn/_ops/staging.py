"""Makes the array work of an operator one compiled call, which has its name in a profile."""

from collections.abc import Callable

import jax

Body = Callable[..., jax.Array]


def staged(static: int) -> Callable[[Body], Body]:
    """Decorates a function that takes `static` hashable arguments, and then arrays.

    The decorated function takes the operator's public name before them. Outside `jit`, a second
    call dispatches one program and runs none of the function's Python.
    """

    def decorate(body: Body) -> Body:
        def operator(name: str, *arguments: object) -> jax.Array:
            with jax.named_scope(name):
                return body(*arguments)

        return jax.jit(operator, static_argnums=range(static + 1), inline=True)

    return decorate
