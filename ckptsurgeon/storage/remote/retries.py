"""The retry policy for remote requests.

HTTP and hub requests use `call_with_retries`. S3 requests are retried by s3fs and botocore, with the attempt counts
defined here. Google Cloud Storage requests use the default policy of gcsfs.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
lazy from email.utils import mktime_tz, parsedate_tz

# s3fs repeats each botocore call, so these counts multiply. With both libraries' defaults, a request to an
# unresponsive S3 server would fail only after 30 minutes.
BOTOCORE_MAX_ATTEMPTS = 3
S3FS_MAX_ATTEMPTS = 2

TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_BACKOFF_DELAYS = (0.25, 1, 2, 4, 8)  # seconds before each further attempt
_MAX_TOTAL_DELAY = 6 * 60  # seconds for one request; the hub's rate limit resets within five minutes


class RetryDelayTooLong(Exception):
    """The server requested a delay that would exceed `_MAX_TOTAL_DELAY`."""

    def __init__(self, delay: float) -> None:
        super().__init__(f"the server requested a delay of {math.ceil(delay):,} seconds")


def call_with_retries[Result](
    request: Callable[[], Result],
    is_transient: Callable[[Exception], bool],
    get_requested_delay: Callable[[Exception], float],
) -> Result:
    """Return the result of `request`. After a transient error, retry with backoff or the server's requested delay."""
    total_delay = 0.0
    for backoff_delay in _BACKOFF_DELAYS:
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            delay = max(backoff_delay, get_requested_delay(error))
        total_delay += delay
        if delay > backoff_delay and total_delay > _MAX_TOTAL_DELAY:
            raise RetryDelayTooLong(delay)
        time.sleep(delay)
    return request()


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds from a `Retry-After` number or date, or 0 if the header is missing or malformed."""
    value = headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if value.isdecimal():
            return float(int(value))
        date = parsedate_tz(value)
        if date:
            return max(0, mktime_tz(date) - time.time())
    return 0
