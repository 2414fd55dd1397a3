"""A throwaway certificate authority, made with the openssl command."""

import subprocess

LOOPBACK_SERVER = ("subjectAltName=IP:127.0.0.1,DNS:localhost", "extendedKeyUsage=serverAuth")


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True).stdout


class CertificateAuthority:
    def __init__(self, folder, name="execproof test root"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        (folder / "req.cnf").write_text("[req]\ndistinguished_name=names\n[names]\n")
        root = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign")
        self.certificate, self.key = self._make("ca", name, root)

    def issue(self, name, extensions=LOOPBACK_SERVER):
        """The paths of a new certificate and its key."""
        leaf = ("basicConstraints=critical,CA:FALSE", "keyUsage=critical,digitalSignature", *extensions)
        return self._make(name, name, leaf, "-CA", self.certificate, "-CAkey", self.key)

    def _make(self, stem, name, extensions, *signer):
        certificate, key = self.folder / f"{stem}.pem", self.folder / f"{stem}.key"
        openssl(
            *("req", "-x509", "-config", self.folder / "req.cnf", "-subj", f"/CN={name}", "-days", 3650),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
            *("-keyout", key, "-out", certificate, *signer),
            *(part for extension in extensions for part in ("-addext", extension)),
        )
        return certificate, key
