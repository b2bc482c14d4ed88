"""Recognising the files that git changed when it checked a store out."""

from collections.abc import Callable

from expstore.errors import DamageError

LFS_POINTER = b"version https://git-lfs"


class CheckoutError(DamageError):
    """The file cannot be read as it is, but nothing is lost, so `repair` must not give it up."""


def check_line_ends(data: bytes, is_original: Callable[[bytes], bool], location: str) -> None:
    """Raise `CheckoutError` if these bytes differ from the original only in their line ends."""
    if b"\r\n" in data and is_original(data.replace(b"\r\n", b"\n")):
        raise CheckoutError(
            f"the line ends of {location} were changed to CRLF, as git does with core.autocrlf; "
            "nothing is lost: clone again with 'git clone -c core.autocrlf=false', and commit a "
            ".gitattributes with the line '* -text' in the store's folder to spare others this"
        )


def check_not_a_pointer(data: bytes, location: str) -> None:
    """Raise `CheckoutError` if these bytes are what Git LFS leaves in place of a file."""
    if data.startswith(LFS_POINTER):
        raise CheckoutError(
            f"{location} is a Git LFS pointer, and not the file itself; "
            "install Git LFS and run 'git lfs pull' in the clone"
        )
