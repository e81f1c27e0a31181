import subprocess


def plain_authority(folder, name):
    """Return the files of a CA as `openssl req -x509` makes it, and of a key and its certificate.

    Such a CA lacks the key usage that Python asks for from 3.13 on.
    """
    authority, key, chain = folder / "ca.crt", folder / "ca.key", folder / "chain.pem"
    make = [
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:prime256v1",
    ]
    for rest in (
        ("-subj", "/CN=ca", "-keyout", key, "-out", authority),
        (
            *("-subj", "/CN=leaf", "-addext", f"subjectAltName={name}"),
            *("-CA", authority, "-CAkey", key, "-keyout", chain, "-out", chain),
        ),
    ):
        subprocess.run([*make, *rest], check=True, capture_output=True)
    return authority, chain
