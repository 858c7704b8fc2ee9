"""The values in a config, and what to say of a bad one."""

import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

Config = Mapping[str, Any]


def flag(config: Config, field: str) -> bool:
    value = config.get(field)
    if value not in (None, False, True):
        raise bad_field(field, value, "true or false")
    return bool(value)


def is_number(value: object) -> bool:
    # float comes first because the check against Real is slow over a long table.
    return isinstance(value, (float, Real)) and not isinstance(value, bool)


def as_list(values: Any) -> Any:
    # Unlike np.asarray, tolist works for a torch tensor on any device and of any dtype.
    return values.tolist() if hasattr(values, "tolist") else values


def bad_field(field: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{field} is {reprlib.repr(value)}, but must be {wanted}.")
