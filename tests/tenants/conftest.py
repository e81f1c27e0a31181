import pytest


@pytest.fixture
def start(lab, tmp_path):
    """Starts a proxy for the tenants `a` and `b`, of which `a` has these terms."""

    def start(backends, terms="", run=lab.proxy, **settings):
        (tmp_path / "tenants").write_text(f"[tenants.a]\n{terms}")
        files = {"api_keys": "a:one,b:two", "tenants_file": tmp_path / "tenants"}
        return run(backends, **files, **settings)

    return start
