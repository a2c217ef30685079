"""What other frameworks call each part of the state.

A slot is `mu`, `nu`, `trace` or `sum_of_squares`, as in our states, or one of the ways to hold
the step that `_steps` converts. In a name, `{}` stands for the parameter's.
"""

ROW_WISE = "row-wise adagrad"

_TORCH_ADAGRAD = {"sum_of_squares": "{}.sum", "count": "{}.step"}
_TORCH_ADAM = {"mu": "{}.exp_avg", "nu": "{}.exp_avg_sq", "count": "{}.step"}
TORCH = {
    "momentum": {"trace": "{}.momentum_buffer", "count": "{}.step"},
    "adam": _TORCH_ADAM,
    "adamax": {**_TORCH_ADAM, "nu": "{}.exp_inf"},
    "radam": _TORCH_ADAM,
    "adagrad": _TORCH_ADAGRAD,
    ROW_WISE: _TORCH_ADAGRAD,
    "muon": {"mu": "{}.momentum_buffer", "count": "{}.step"},
}
MAY_LACK_A_COUNT = ("momentum", "muon", ROW_WISE)

PADDLE = {
    "momentum": {"trace": "{}_velocity_0"},
    "adam": {
        "mu": "{}_moment1_0",
        "nu": "{}_moment2_0",
        "next_b1_power": "{}_beta1_pow_acc_0",
        "next_b2_power": "{}_beta2_pow_acc_0",
    },
    "adamax": {"mu": "{}_moment_0", "nu": "{}_inf_norm_0", "next_b1_power": "{}_beta1_pow_acc_0"},
    "adagrad": {"sum_of_squares": "{}_moment_0"},
    "radam": {
        "mu": "{}_moment1_0",
        "nu": "{}_moment2_0",
        "b1_powers": "{}_beta1_pow_0",
        "b2_powers": "{}_beta2_pow_0",
        "rhos": "{}_rho_0",
    },
}

_POPART_ADAM = {"mu": "Accl1___{}", "nu": "Accl2___{}", "count": "Step___{}"}
POPART = {"momentum": {"trace": "Accl___{}"}, "adam": _POPART_ADAM, "adamax": _POPART_ADAM}

CONVENTIONS = {"torch": TORCH, "paddle": PADDLE, "popart": POPART}
"""By framework and rule. AdamW and LAMB have Adam's state."""

MOMENTS = ("mu", "nu", "trace", "sum_of_squares")


def owner(convention: str, key: str) -> tuple[str, str] | None:
    """Returns the parameter that a key belongs to, and its slot, if the convention has the key."""
    for slots in CONVENTIONS[convention].values():
        for slot, pattern in slots.items():
            before, _, after = pattern.partition("{}")
            if key.startswith(before) and key.endswith(after):
                return key.removeprefix(before).removesuffix(after), slot
    return None
