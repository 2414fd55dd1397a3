import os

import pytest
from shop_site import open_site


@pytest.fixture
def site(home, tmp_path):
    with open_site(tmp_path) as opened:
        yield opened


@pytest.fixture(scope="module")
def lasting_site(tmp_path_factory):
    """One for a whole module, which must then open no other embedded store."""
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("EXECPROOF_")]:
            patch.delenv(name)
        patch.setenv("EXECPROOF_HOME", str(folder / "home"))
        patch.chdir(folder)
        with open_site(folder) as opened:
            yield opened
