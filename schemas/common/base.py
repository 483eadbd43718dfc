"""The base class and the scalar types of requests and results."""

import secrets
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, Strict

from schemas.errors import TooLargeError


class Schema(BaseModel):
    """Rejects unknown fields, NaN and infinity. A field's docstring is its description in OpenAPI."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


Number = Annotated[float, Strict(), Field(allow_inf_nan=False)]
"""An entry of a list or mapping: a JSON number, never text, a boolean, NaN or infinity."""

Real = Annotated[float, BeforeValidator(_reject_boolean)]
"""A numeric option. It may be text, since the options of an uploaded file come in the query string."""

Integer = Annotated[int, BeforeValidator(_reject_boolean)]
"""An integer option; 1e6 is accepted for 1000000."""

# JavaScript clients round integers past 2⁵³, and could not send such a seed back.
_SEED_BITS = 53

Seed = Annotated[
    int,
    Field(
        ge=0,
        lt=2**64,
        default_factory=lambda: secrets.randbits(_SEED_BITS),
        description="The same seed gives the same result. Random if omitted, and returned.",
    ),
    BeforeValidator(lambda seed: secrets.randbits(_SEED_BITS) if seed is None else _reject_boolean(seed)),
]
"""A request's `seed: Seed` always holds a number once the request is validated."""


def check_limit(limit: int, amount: float, noun: str, hint: str = "") -> None:
    """Raise `TooLargeError` if `amount` of `noun` (a plural noun) exceeds `limit`. `hint` ends the message."""
    if amount > limit:
        formatted = f"{amount:,.0f}" if amount < 1e18 else "over 10¹⁸"
        raise TooLargeError(f"Too many {noun}: {formatted}, where the limit is {limit:,}. {hint}".rstrip())


def limit_size(limit: int, noun: str, hint: str = "") -> AfterValidator:
    """Annotate a number, or something with a length, so that it is `too_large` past `limit`."""

    def check_size(value: Any) -> Any:
        if value is not None and (amount := value if isinstance(value, (int, float)) else len(value)) > limit:
            check_limit(limit, amount, noun, hint)
        return value

    return AfterValidator(check_size)
