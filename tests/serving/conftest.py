import pytest

from tests.chat.desk import train


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    for needed in ("openai", "uvicorn", "starlette"):
        pytest.importorskip(needed)
    train(folder := tmp_path_factory.mktemp("desk")).succeeded()
    return folder
