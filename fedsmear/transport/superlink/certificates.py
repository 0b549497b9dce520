"""The federation's own certificate authority, and the coordinator's certificate."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_DAYS, SERVER_DAYS = 3650, 397
AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedsmear federation authority")])
PEM = serialization.Encoding.PEM


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        AUTHORITY,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _with_key(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> bytes:
    """One file, so that a crash cannot leave a certificate beside another's key."""
    return certificate.public_bytes(PEM) + key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def new_authority() -> bytes:
    """A self-signed authority and its key, as PEM."""
    key = ec.generate_private_key(ec.SECP384R1())
    signing_only = x509.KeyUsage(
        False, False, False, False, False, key_cert_sign=True, crl_sign=True, encipher_only=False, decipher_only=False
    )
    builder = _builder(AUTHORITY, key, AUTHORITY_DAYS).add_extension(x509.BasicConstraints(True, 0), critical=True)
    return _with_key(builder.add_extension(signing_only, critical=True).sign(key, hashes.SHA384()), key)


def new_server_certificate(authority: bytes, host: str) -> bytes:
    """A certificate for `host`, signed by the authority, and its key, as PEM."""
    signer, key = serialization.load_pem_private_key(authority, None), ec.generate_private_key(ec.SECP384R1())
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    builder = (
        _builder(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedsmear coordinator")]), key, SERVER_DAYS)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    return _with_key(builder.sign(signer, hashes.SHA384()), key)


def public_part(pem: bytes) -> str:
    """The certificate without its key."""
    return x509.load_pem_x509_certificate(pem).public_bytes(PEM).decode()


def expiry(pem: bytes) -> datetime:
    """When the certificate stops being valid."""
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc
