"""Certificates, and the config that names them."""

import trustme

from tenure.rpc import Tls


def issue(folder, name="tenure"):
    """The settings of a caller whose certificate comes from a new authority."""
    authority = trustme.CA()
    leaf = authority.issue_cert(name)
    pems = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for kind, pem in pems.items():
        pem.write_to_path(folder / kind)
    return Tls(name, *(str(folder / kind) for kind in pems))


def keys_of(tls, prefix=""):
    return "".join(f'{prefix}{key} = "{value}"\n' for key, value in vars(tls).items())


def table(tls, *, mutual):
    return f"[tls]\n{keys_of(tls)}mutual = {str(mutual).lower()}\n"
