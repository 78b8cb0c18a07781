"""What the command line's HTTP clients share: the key that they present, and advice on a certificate."""

import os
import ssl

from baton.errors import BatonError

KEY_VARIABLE = "BATON_API_KEY"


def read_key(variable: str = KEY_VARIABLE) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BatonError(f"{variable} must be printable ASCII")
    return key


def describe_untrusted(url: str, error: ssl.SSLCertVerificationError) -> str:
    hint = "SSL_CERT_FILE can name the certificate to trust"
    return f"the certificate of {url} is not trusted ({error.verify_message}); {hint}"
