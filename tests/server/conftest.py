import pytest
from harness import XING, Server


@pytest.fixture(scope="session")
def xing():
    """The tiny Xing4.0, always drafting two tokens."""
    flags = ["-c", "8192", "--spec-draft-n-min", "2", "--spec-draft-n-max", "2", "-a", "tiny"]
    with Server("-m", XING, *flags) as server:
        yield server
