"""Converting a failed request to a `SurgeryError` that contains no credentials."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.paths import redact_address
from ckptsurgeon.storage.remote.retries import RetryDelayTooLong


@contextmanager
def wrap_request_errors(action: str, address: str, hint: str) -> Iterator[None]:
    """Re-raise any error of a driver as "Cannot <action> <address>: <cause>", with `hint` as its second line.

    The driver's error is not chained, since a traceback would print the URLs in it.
    """
    try:
        yield
    except SurgeryError as error:
        raise error from None
    except RetryDelayTooLong as error:
        raise SurgeryError(
            f"Cannot {action} {redact_address(address)}: {error}.", "Try again after that delay."
        ) from None
    except Exception as error:
        raise SurgeryError(
            f"Cannot {action} {redact_address(address)}: {_describe_error(error, address)}.", hint
        ) from None


def _describe_error(error: Exception, address: str) -> str:
    if isinstance(error, TimeoutError):
        return "the request timed out"
    if isinstance(error, FileNotFoundError):
        return "there is no such file, directory or bucket"
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return f"the server responded with the status {status}"
    # A driver may quote any part of `address` in any encoding, so its message is omitted if there are credentials.
    lines = str(error).strip().splitlines() if redact_address(address) == address else []
    return lines[0].rstrip(".") if lines else type(error).__name__


def build_file_changed_error(address: str) -> SurgeryError:
    return SurgeryError(f"{redact_address(address)} changed after it was opened.", "Open it again.")
