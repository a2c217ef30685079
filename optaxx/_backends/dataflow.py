"""Following a fact, such as "this comes from the weights", through a jaxpr."""

from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from optaxx._types import T


def follow(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    of_constant: Callable[[Var | Literal], T],
    of_results: Callable[[JaxprEqn, list[T]], T],
) -> list[T]:
    """Returns the fact about each result of a program. It looks inside calls of `jit`.

    Args:
        jaxpr: The program.
        inputs: The fact about each of its arguments.
        of_constant: Gives the fact about a constant.
        of_results: Gives the fact about an equation's results, from those about its operands.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Var | Literal) -> T:
        if isinstance(var, Var) and var in known:
            return known[var]
        return of_constant(var)

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if eqn.primitive.name == "jit":
            results = follow(eqn.params["jaxpr"].jaxpr, operands, of_constant, of_results)
        elif eqn.params.get("branches_platforms"):  # All give the same result as the last.
            results = follow(
                eqn.params["branches"][-1].jaxpr, operands[1:], of_constant, of_results
            )
        elif eqn.primitive.name == "optimization_barrier":
            results = operands
        else:
            results = [of_results(eqn, operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields every equation, at any depth. Of forms for several platforms, it takes the plain."""
    for eqn in jaxpr.eqns:
        yield eqn
        inner = list(jaxprs_in_params(eqn.params))
        if eqn.params.get("branches_platforms"):
            inner = inner[-1:]
        for program in inner:
            yield from equations(program)
