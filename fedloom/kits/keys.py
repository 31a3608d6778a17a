"""A site's key, which both joins the federation and signs the site's replies."""

from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedloom.errors import InputError

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_SCHEME = ec.ECDSA(hashes.SHA384())


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def private_text(key: PrivateKey) -> str:
    """In OpenSSH's format, the only one that a SuperNode reads."""
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    return key.private_bytes(encoding, form, serialization.NoEncryption()).decode()


def public_text(key: PublicKey) -> str:
    encoding, form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_bytes(encoding, form).decode()


def read_private_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), password=None)
    except FileNotFoundError:
        raise InputError(
            f"There is no key {path}. Put the site's private key there, or make one with "
            "`fedloom keygen` and send its public half to the coordinator."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey):
        raise InputError(
            f"{path} is not an ECDSA private key in OpenSSH format without a password."
        )
    return key


def parse_public_key(text: str, source: str) -> PublicKey:
    if "PRIVATE KEY" in text:
        raise InputError(f"{source} is a private key, which must stay at its site. Use site.pub.")
    try:
        key = serialization.load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise InputError(f"{source} is not an ECDSA public key, as `fedloom keygen` writes it.")
    return key


def sign(key: PrivateKey, statement: bytes) -> bytes:
    return key.sign(statement, _SCHEME)


def is_signed(key: PublicKey, statement: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, statement, _SCHEME)
    except InvalidSignature:
        return False
    return True
