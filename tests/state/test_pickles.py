import pickle
import pickletools

import pytest

from optaxx._state import base, classes

KINDS = [x for x in base.State.__subclasses__() if x.__mro__[1].__module__.startswith("optaxx.")]


@pytest.mark.parametrize("kind", [*KINDS, classes.Quantized], ids=lambda kind: kind.__name__)
def test_a_pickle_names_only_the_module_that_stays_for_good(kind):
    state = kind(*range(len(kind._fields)))
    saved = pickle.dumps(state)
    words = [arg for _, arg, _ in pickletools.genops(saved) if isinstance(arg, str)]
    assert words == ["optaxx._foundations.states", kind.__name__]
    assert type(pickle.loads(saved)) is kind
