"""The base of the typed records that a store's JSON documents are made of.

msgspec checks each member's type. It would drop the members that it does not know, which a later
release may have added, so each record keeps those and writes them out again.
"""

from collections.abc import Collection
from functools import cache
from typing import Annotated, Any, Self

import msgspec

from expstore.storage.records.documents import Document, MalformedError, encode

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A JSON object with typed members. A member that has its default value is not written."""

    # The name in JSON is one that no member has.
    unknown_members: Document = msgspec.field(default_factory=dict, name="")

    @classmethod
    def from_document(cls, document: object) -> Self:
        """Raises `MalformedError`, naming the member, if the document is not such a record."""
        try:
            record = msgspec.convert(document, cls)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise MalformedError(str(error)) from error
        _keep_unknown_members(record, document)
        return record

    def encoded(self) -> bytes:
        """The bytes of a file that holds this record, with its checksum."""
        return encode(self.members(), default=Record.members)

    def members(self) -> Document:
        """The members to write, by their names in JSON. Nested records stay records."""
        required = self.required_keys()
        members = {}
        for key, (attribute, default) in _fields(type(self)).items():
            value = getattr(self, attribute)
            if key in required or value != default:
                members[key] = value
        return members | self.unknown_members

    def required_keys(self) -> Collection[str]:
        """The members that must be in the document, although they have defaults."""
        return ()


@cache
def _fields(kind: type[Record]) -> dict[str, tuple[str, object]]:
    """The attribute and the default of each member, by its name in JSON."""
    fields = {}
    for field in msgspec.structs.fields(kind):
        factory = field.default_factory
        default = factory() if callable(factory) else field.default
        fields[field.encode_name] = field.name, default
    del fields[""]
    return fields


def _keep_unknown_members(parsed: object, document: Any) -> None:
    """Go through what msgspec has made and what it was made from, side by side."""
    if parsed is document:
        return
    if isinstance(parsed, Record):
        fields = _fields(type(parsed))
        for key in parsed.required_keys():
            if key not in document:
                raise MalformedError(f"{key!r} is missing")
        for key, value in document.items():
            if key in fields:
                _keep_unknown_members(getattr(parsed, fields[key][0]), value)
            else:
                parsed.unknown_members[key] = value
    elif isinstance(parsed, list):
        for item, source in zip(parsed, document, strict=True):
            _keep_unknown_members(item, source)
    elif isinstance(parsed, dict):
        for key, item in parsed.items():
            _keep_unknown_members(item, document[key])
