"""deploy/compose, as Compose itself reads it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tenure.client import Client
from tenure.runner.executions import LAST_COMMITS_S
from tests.deployed.programs import DEPLOY, output_of
from tests.deployed.proxies import haproxy
from tests.deployed.site import Site, keys_for, work, workspace_of_sync
from tests.support.cluster import SERVING, health_of
from tests.support.waiting import eventually


def read_compose(**variables):
    # A developer's own .env may hold real keys.
    files = ["--file", DEPLOY / "compose/compose.yaml", "--env-file", os.devnull]
    rendered = output_of("docker-compose", *files, "config", "--format=json", env=variables)
    return json.loads(rendered)["services"]


def environment_of(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def collect_spans(site, address):
    """In Jaeger's place. Returns the exports, as bytes."""
    exports, server = [], grpc.server(ThreadPoolExecutor(1))
    export = grpc.unary_unary_rpc_method_handler(lambda data, _: exports.append(data) or b"")
    name = "opentelemetry.proto.collector.trace.v1.TraceService"
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, {"Export": export})]
    )
    server.add_insecure_port(address)
    server.start()
    site.callback(server.stop, 0)
    return exports


def test_there_is_no_default_password_and_no_port_off_loopback():
    with pytest.raises(AssertionError, match="POSTGRES_PASSWORD"):
        read_compose()
    services = read_compose(POSTGRES_PASSWORD="chosen").values()
    assert {port["host_ip"] for each in services for port in each.get("ports", [])} == {"127.0.0.1"}


async def test_its_commands_make_a_deployment_that_works(postgres, model, tmp_path):
    services = read_compose(POSTGRES_PASSWORD="chosen", **keys_for(model))
    migrate, balancer = services["migrate"], services["balancer"]
    with Site(tmp_path, postgres.new_database("template0"), services) as site:
        exports = collect_spans(site, f"{site.hosts['jaeger']}:4317")
        site.run("migrate", migrate["command"], environment_of(migrate))
        token = site.run("migrate", ["token"], environment_of(migrate)).stdout.strip()

        for name, service in services.items():
            if "build" in service and service is not migrate:
                for volume in service["volumes"]:
                    if volume["type"] == "bind":
                        site.mount(name, volume["target"], Path(volume["source"]).read_text())
                site.launch(name, service["command"], environment_of(service))
        [config], [port] = balancer["volumes"], balancer["ports"]
        address = f"{site.hosts['balancer']}:{port['target']}"
        balancing = site.localize(Path(config["source"]).read_text(), "balancer")
        site.enter_context(haproxy(tmp_path, balancing, address))
        site.await_ready()
        await eventually(lambda: health_of(address) == SERVING)

        runner = site.config_of("runner-1")
        grace_s = int(services["runner-1"]["stop_grace_period"].removesuffix("s"))
        assert grace_s > runner.runner.drain_s + LAST_COMMITS_S
        async with Client(address, token) as client:
            chat = await work(client, model, site.workspace)
            assert await workspace_of_sync(address, token) == runner.workspace
            await site.services.pop("runner-1").terminate()
            chat.script("still here")
            assert await chat.run() == "still here"
        await site.stop()
        assert b"tenure-compaction" in b"".join(exports)
