"""A change of directory, as a copy of the session sees it."""

from tenure.testing import Call


async def test_a_copy_stays_a_copy_when_its_original_changes_directory(
    laptop, cloud, chat, tmp_path
):
    await chat.call(Call("bash", command="true"))
    (other := tmp_path / "other").mkdir()
    await chat.client.set_directory(chat.id, other)
    exported = laptop.shell(tmp_path)("sync", "export", chat.id).stdout
    cloud.shell(tmp_path)("sync", "import", "-", input=exported)
    copy = await chat.through(cloud.sessions).get()
    assert (copy.copy, copy.directory) == (True, str(other))
