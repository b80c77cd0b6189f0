"""What the bodies of all APIs are made of. A field that a body does not name is refused, and null is no value."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each of many faulty items would make its own error
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
TokenIds = Items[Count]
Object = dict[str, Any]
FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Temperature = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
BY_TYPE = Field(discriminator="type")


class Body(BaseModel):
    """Its validator is built late, since every command imports it and few use it."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class Echoed(Body):
    """Clients send our replies back whole, with fields that mean nothing in a request."""

    model_config = ConfigDict(extra="ignore")


class Addressed(Body):
    model: str | None = None
