"""The base class and the value types that the sections of settings share."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt


def _refuse_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


USERS_FILE = "FILE.py:NAME"
Count = Annotated[int, BeforeValidator(_refuse_booleans), Field(gt=0, lt=1 << 31)]
Whole = Annotated[NonNegativeInt, BeforeValidator(_refuse_booleans), Field(lt=1 << 63)]
Proportion = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Sources = Text | Annotated[list[Text], Field(min_length=1)]


def one_of(*choices: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in choices and not (USERS_FILE in choices and ":" in name):
            raise ValueError(f"should be {', '.join(choices[:-1])} or {choices[-1]}")
        return name

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
