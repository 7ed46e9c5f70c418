"""Chain structural functions into one."""

import inspect
from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from nlme_pymc.dynamics.equations import Doses

type Part = Callable[..., dict[str, Any]]

_LINKS = {
    "supply": "an absorption, such as nl.pk.first_order or nl.pk.intravenous",
    "elimination": "an elimination, such as nl.pk.linear",
    "eliminated": "compartments, such as nl.pk.one_compartment",
}


_SHARED = {"t", "doses", "cp", "ce", *_LINKS}


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", None) or repr(function).split(" at 0x")[0])


class Composed:
    """A structural function whose arguments are those of its parts that no earlier part returns."""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts, self.__name__ = parts, " + ".join(map(name_of, parts))
        arguments: dict[str, inspect.Parameter] = {}
        produced: dict[str, Any] = {}
        symbols: dict[str, Any] = {"doses": Doses()}
        _refuse_clashes(parts)
        for part in parts:
            for name, argument in inspect.signature(part).parameters.items():
                if name in _LINKS and name not in produced:
                    raise ValueError(f"{name_of(part)} must come after {_LINKS[name]}.")
                if name not in produced and (
                    name not in arguments or argument.default is argument.empty
                ):
                    arguments[name] = argument.replace(kind=argument.KEYWORD_ONLY)
                if name not in symbols and argument.default is argument.empty:
                    symbols[name] = pt.dscalar(name)
            produced |= _call(part, symbols | produced)
        self.__signature__ = inspect.Signature(list(arguments.values()))

    def __call__(self, **arguments: Any) -> dict[str, Any]:
        self.__signature__.bind(**arguments)
        produced: dict[str, Any] = {}
        for part in self.parts:
            produced |= _call(part, arguments | produced)
        return {name: value for name, value in produced.items() if isinstance(value, Variable)}


def _refuse_clashes(parts: tuple[Part, ...]) -> None:
    """A user's part may share a parameter on purpose. Two of the libraries' never mean to."""
    owners: dict[str, Part] = {}
    for part in filter(lambda part: part.__module__.startswith(f"{__package__}."), parts):
        for name in inspect.signature(part).parameters.keys() - _SHARED:
            if owners.setdefault(name, part) is not part:
                raise ValueError(
                    f"{name_of(owners[name])} and {name_of(part)} each have their own {name}. "
                    "Call one of them from a function of yours that gives it another name."
                )


def _call(part: Part, known: dict[str, Any]) -> dict[str, Any]:
    return part(
        **{name: known[name] for name in inspect.signature(part).parameters if name in known}
    )


def compose(*parts: Part) -> Composed:
    """One structural function from several, each of which may take the earlier ones' outputs.

    Examples
    --------
    >>> import nlme_pymc as nl
    >>> structure = nl.compose(nl.pk.oral_1cpt, nl.pd.effect_compartment, nl.pd.emax)
    >>> saturable = nl.compose(nl.pk.transit(3), nl.pk.michaelis_menten, nl.pk.two_compartments)
    """
    return Composed(tuple(p for part in parts for p in getattr(part, "parts", (part,))))
