"""What all request objects share: parsing, and what becomes of fields that we do not implement."""

from collections.abc import Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from engine.server.errors import ApiError
from engine.server.protocol.ignored import IgnoredNames
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_FIELDS

T = TypeVar("T")
# Stops at the first bad item, so that a million of them cost no more than one.
Items = Annotated[list[T], Field(fail_fast=True)]

# Fields that give away a body that was sent to the wrong route.
_ROUTES_OF_FIELD = {
    "prompt": "/v1/completions",
    "messages": "/v1/chat/completions",
    "input": "/v1/responses, /v1/embeddings and /classify",
}


class Refused:
    """Why a field that would change the answer is not implemented, and its values that ask for
    nothing and so may pass."""

    def __init__(self, reason: str, *harmless: object) -> None:
        self.reason = reason
        self.harmless = harmless


def fault(field: str, message: str, code: str = "invalid_value") -> PydanticCustomError:
    """An error about `field` of the object that is being validated."""
    return PydanticCustomError(
        "fault", "{message}", {"message": message, "field": field, "code": code}
    )


def missing(field: str) -> PydanticCustomError:
    return fault(field, "Field required", "missing_required_parameter")


def at_most(count: int) -> BeforeValidator:
    """Bound a list or an object before its items are looked at."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > count:
            raise ValueError(f"it has {len(value):,} items and the limit is {count:,}")
        return value

    return BeforeValidator(check)


class Object(BaseModel):
    """A JSON object in a request. A null is the same as leaving the field out, and 2.0 as 2.

    A field that is neither declared nor `refused` is ignored, and the log says so once.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True, extra="ignore", strict=True)
    ignored_names: ClassVar[IgnoredNames] = IgnoredNames()
    refused: ClassVar[Mapping[str, Refused]] = {}  # A subclass adds to those of its bases.
    # Keys that are refused if the field that they stand for is absent, and are ignored otherwise.
    mistaken_for: ClassVar[Mapping[str, str]] = {}
    has_users_keys: ClassVar[bool] = False  # Its other keys are data, and stay out of the log.
    # For each value of `type`, the fields that it needs. Those of the other types are refused.
    fields_of_type: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        inherited = {
            name: refused
            for base in cls.__bases__
            for name, refused in getattr(base, "refused", {}).items()
            if name not in cls.model_fields
        }
        cls.refused = inherited | vars(cls).get("refused", {})

    @classmethod
    def parse(cls, data: object) -> Self:
        if not isinstance(data, dict):
            raise ApiError("The request must be a JSON object.", code="invalid_json")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error, data) from None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise ValueError(f"it has {len(data):,} keys and the limit is {MAX_FIELDS}")
        given = {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data.items()
            if value is not None
        }
        # First, as an object of an unknown type has unknown keys too.
        if has_type := "type" in given and "type" in cls.model_fields:
            cls._check_type(given["type"])
        known = {field.alias or name for name, field in cls.model_fields.items()}
        if others := {key: given.pop(key) for key in list(given) if key not in known}:
            cls._check_other_keys(others, given, known)
        if has_type and cls.fields_of_type:
            cls._check_fields_of_type(given)
        return given

    @classmethod
    def _check_type(cls, kind: object) -> None:
        types = get_args(cls.model_fields["type"].annotation)
        if types and kind not in types:
            shown = repr(kind[:64]) if isinstance(kind, str) else "a value that is not a string"
            message = f"{shown} is not supported. Use {' or '.join(types)}."
            raise fault("type", message, "unsupported_value")

    @classmethod
    def _check_fields_of_type(cls, given: Json) -> None:
        needed = cls.fields_of_type.get(given["type"], ())
        for field in needed:
            if field not in given:
                raise missing(field)
        for field in chain(*cls.fields_of_type.values()):
            if field not in needed and given.get(field):
                raise fault(field, f"it does not go with the `type` {given['type']!r}. Remove it.")

    @classmethod
    def _check_other_keys(cls, others: Json, given: Json, known: set[str]) -> None:
        required = (f.alias or name for name, f in cls.model_fields.items() if f.is_required())
        absent = [name for name in required if name not in given]
        for key, value in others.items():
            if refused := cls.refused.get(key):
                if value not in refused.harmless:
                    raise fault(key, f"not supported: {refused.reason}.", "unsupported_parameter")
            elif (meant := cls.mistaken_for.get(key)) and meant not in given:
                raise fault(key, f"unknown field. It belongs in `{meant}`.", "unknown_parameter")
            elif not absent:
                if not cls.has_users_keys:
                    cls.ignored_names.note("request field", key, known)
            elif hint := cls._meant_by(key[:64], absent):
                raise fault(key[:64], f"unknown field. {hint}", "unknown_parameter")

    @classmethod
    def _meant_by(cls, key: str, absent: list[str]) -> str | None:
        """The object fails anyway, for lack of the `absent` fields. This key may be why."""
        if issubclass(cls, Body) and key in _ROUTES_OF_FIELD:
            return f"It belongs to {_ROUTES_OF_FIELD[key]}."
        nearest = get_close_matches(key.strip().lower(), absent, n=1)
        return f"Did you mean {nearest[0]!r}?" if nearest else None


class Body(Object):
    """The body of a POST request."""

    refused = {"extra_body": Refused("put its fields at the top level of the request", {})}
    model: str | None = None


def _explain(error: ValidationError, data: Json) -> ApiError:
    # A union fails once for each member. The one that got furthest is the one that was meant.
    details = error.errors(include_url=False, include_input=False)
    path, detail = max(
        ((_path(detail, data), detail) for detail in details),
        key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")),
    )
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        message = "Input should be an object"
    code = "missing_required_parameter" if detail["type"] == "missing" else "invalid_value"
    return ApiError(
        f"{param or 'The request'}: {message}",
        param or None,
        code=detail.get("ctx", {}).get("code", code),
    )


def _path(detail: ErrorDetails, data: Any) -> list[str | int]:
    """The error's place in the request: its location, less the names of unions' members."""
    path: list[str | int] = []
    for part in detail["loc"]:
        if isinstance(data, list) if isinstance(part, int) else _has(data, part):
            data = data[part]
            path.append(part if isinstance(part, int) else part[:64])
    if detail["type"] == "missing" and path[-1:] != [detail["loc"][-1]]:
        path.append(detail["loc"][-1])
    elif detail["type"] == "fault":
        path.append(detail["ctx"]["field"])
    return path


def _has(data: object, key: str) -> bool:
    return isinstance(data, dict) and key in data
