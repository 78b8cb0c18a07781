"""Names a request in responses and in the log."""

import re
import secrets

HEADER = "x-request-id"
_SAFE = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")


def request_id(offered: object) -> str:
    """The client's own id if it is safe to repeat in a header or a log, or else a new one."""
    return offered if isinstance(offered, str) and _SAFE.fullmatch(offered) else secrets.token_hex(16)
