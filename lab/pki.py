"""One cluster's certificates and kubeconfigs."""

import base64
import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_YEAR = timedelta(days=365)


class Pki:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca, _ = self._write("ca", self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name: str, lifetime: timedelta = _YEAR) -> tuple[Path, Path]:
        """Certificate and key, good for a loopback server and for a cluster administrator."""
        hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
        key = ec.generate_private_key(ec.SECP256R1())
        return self._write(name, key, x509.SubjectAlternativeName(hosts), lifetime)

    def kubeconfig(self, user: str, server: str) -> Path:
        ca, cert, key = (base64.b64encode(p.read_bytes()).decode() for p in (self.ca, *self.issue(user)))
        context = f"{user}@kubernetes"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": context,
            "contexts": [{"name": context, "context": {"cluster": "kubernetes", "user": user}}],
            "clusters": [
                {"name": "kubernetes", "cluster": {"server": server, "certificate-authority-data": ca}}
            ],
            "users": [{"name": user, "user": {"client-certificate-data": cert, "client-key-data": key}}],
        }
        path = self._folder / f"{user}.conf"
        path.touch(0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def _write(
        self,
        name: str,
        key: ec.EllipticCurvePrivateKey,
        extension: x509.ExtensionType,
        lifetime: timedelta = _YEAR,
    ) -> tuple[Path, Path]:
        now = datetime.now(UTC)
        usage = x509.KeyUsage(True, False, False, False, False, name == "ca", False, False, False)
        cert = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name},O=system:masters"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca,O=system:masters"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + lifetime)
            .add_extension(extension, critical=name == "ca")
            # Python 3.13 verifies strictly, and wants these three.
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        cert_path, key_path = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        cert_path.write_bytes(cert.public_bytes(pem))
        key_path.write_bytes(
            key.private_bytes(
                pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )
        return cert_path, key_path
