import pytest

from tests.support.chat import Chat


@pytest.fixture
def chat_with(client, model, directory):
    return lambda name, **settings: Chat.create(client, model, directory, model=name, **settings)
