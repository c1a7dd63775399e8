"""The checks on the protos can fail."""

import shutil

import pytest

from tests.clients.programs import ROOT, TOOLS, run, succeed


@pytest.fixture
def copy(tmp_path):
    """What the scripts need of the repository, without its history."""
    for folder in ("proto", "scripts", "gen/ts", "gen/go"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("buf.yaml", "buf.gen.yaml"):
        shutil.copy(ROOT / file, tmp_path)
    for installed in (TOOLS, ROOT / ".venv"):
        (tmp_path / installed.name).symlink_to(installed)
    return tmp_path


def change_prompt_request(copy, field):
    proto = copy / "proto/tenure/v1/session_service.proto"
    proto.write_text(proto.read_text().replace("string input_id = 3;", field, 1))


def test_a_new_field_breaks_no_client_but_makes_the_stubs_stale(copy):
    change_prompt_request(copy, "string input_id = 3;\n  string mood = 99;")
    succeed(copy / "scripts/check-breaking")
    stale = run(copy / "scripts/generate-clients", "--check")
    assert stale.returncode == 1
    assert "is stale" in stale.stderr

    succeed(copy / "scripts/generate-clients")
    succeed(copy / "scripts/generate-clients", "--check")
    assert "mood: string" in (copy / "gen/ts/tenure/v1/session_service_pb.d.ts").read_text()
    assert "GetMood()" in (copy / "gen/go/tenure/v1/session_service.pb.go").read_text()


def test_a_changed_type_is_breaking_until_the_baseline_is_refreshed(copy):
    change_prompt_request(copy, "int64 input_id = 3;")
    broken = run(copy / "scripts/check-breaking")
    assert broken.returncode != 0
    assert '"input_id" on message "PromptRequest" changed type' in broken.stdout

    succeed(copy / "scripts/check-breaking", "--refresh")
    succeed(copy / "scripts/check-breaking")
