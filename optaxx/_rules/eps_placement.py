"""Where a rule adds `eps`. Each place has one name, which says what `eps` is added to."""

from optaxx._arguments import check_choice

# Names that earlier releases took, and that programs may still pass.
_SYNONYMS = {"after_correction": "denominator", "decay": "moment", "root": "moment"}


def check_placement(value: str, *places: str) -> str:
    """Checks that `eps_placement` is one of a rule's places, and returns that place's name."""
    known = isinstance(value, str) and _SYNONYMS.get(value) in places
    return check_choice("eps_placement", _SYNONYMS[value] if known else value, places)
