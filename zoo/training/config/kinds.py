"""The kinds of value that a key can hold."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    """Used as it is for a section that holds only hints and refused keys."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)
