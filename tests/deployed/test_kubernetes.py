"""deploy/kubernetes, as kustomize builds it."""

import re

import psycopg
import pytest
import trustme
import yaml

from tenure.client import Client
from tenure.rpc import Tls
from tenure.runner.executions import LAST_COMMITS_S
from tests.deployed.programs import DEPLOY, output_of
from tests.deployed.site import Site, keys_for, work, workspace_of_sync
from tests.support.cluster import SERVING, health_of

VARIANTS = ["base", "istio"]


def build(variant):
    return output_of("kustomize", "build", DEPLOY / "kubernetes" / variant)


class Manifests:
    def __init__(self, variant):
        self._resources = list(yaml.safe_load_all(build(variant)))

    def __getitem__(self, kind):
        return {each["metadata"]["name"]: each for each in self._resources if each["kind"] == kind}

    @property
    def templates(self):
        specs = {name: each["spec"] for name, each in (self["Deployment"] | self["Job"]).items()}
        specs |= {name: job["spec"]["jobTemplate"]["spec"] for name, job in self["CronJob"].items()}
        return {name: spec["template"] for name, spec in specs.items()}


def command_of(site, name, pod, secrets):
    """The arguments and the environment that a kubelet would give the pod's container."""
    [container] = pod["containers"]
    environment = {}
    for source in container.get("envFrom", []):
        environment |= secrets[source["secretRef"]["name"]]
    for variable in container["env"]:
        match variable["valueFrom"]:
            case {"secretKeyRef": {"name": secret, "key": key}}:
                environment[variable["name"]] = secrets[secret][key]
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                environment[variable["name"]] = site.hosts[name]
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], a) for a in container["args"]]
    return arguments, environment


def mount_volumes(site, name, pod, config_maps, secrets):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        match volumes[mount["name"]]:
            case {"configMap": {"name": source}}:
                site.mount(name, mount["mountPath"], config_maps[source]["data"][mount["subPath"]])
            case {"secret": {"secretName": source}}:
                for file, text in secrets[source].items():
                    site.mount(name, f"{mount['mountPath']}/{file}", text)


def tls_secret():
    authority = trustme.CA()
    leaf = authority.issue_cert("tenure")
    pems = authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem
    names = "ca.crt", "tls.crt", "tls.key"
    return {name: pem.bytes().decode() for name, pem in zip(names, pems, strict=True)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_manifests_fit_the_schemas(variant, tmp_path):
    (path := tmp_path / "built.yaml").write_text(build(variant))
    report = output_of("kubernetes-validate", "--strict", path).splitlines()
    # It has no schema for Istio's own kind.
    unchecked = [line for line in report if "passed" not in line]
    assert report and all("PeerAuthentication" in line for line in unchecked)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_manifests_are_safe_by_default(variant):
    manifests = Manifests(variant)
    [config] = manifests["ConfigMap"].values()
    strict = [each["spec"]["mtls"]["mode"] for each in manifests["PeerAuthentication"].values()]
    assert ("mesh = true" in config["data"]["config.toml"]) == (strict == ["STRICT"])
    assert manifests["CronJob"]["prune"]["spec"]["suspend"]
    assert manifests["PodDisruptionBudget"].keys() == manifests["Deployment"].keys()
    for template in manifests.templates.values():
        [container] = (pod := template["spec"])["containers"]
        assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize("variant", VARIANTS)
async def test_their_commands_make_a_deployment_that_works(variant, postgres, model, tmp_path):
    manifests, database_url = Manifests(variant), postgres.new_database("template0")
    pods = {name: template["spec"] for name, template in manifests.templates.items()}
    secrets = {"tenure-database": {"url": database_url}, "tenure-keys": keys_for(model)}
    tls = None
    if variant == "base":
        secrets["tenure-tls"] = tls_secret()
        (tmp_path / "ca.crt").write_text(secrets["tenure-tls"]["ca.crt"])
        tls = Tls("tenure", str(tmp_path / "ca.crt"))

    with Site(tmp_path, database_url, pods) as site:
        commands = {name: command_of(site, name, pod, secrets) for name, pod in pods.items()}
        addresses = {}
        for name in manifests["Deployment"]:
            service = manifests["Service"][name]["spec"]
            assert service["selector"] == manifests.templates[name]["metadata"]["labels"]
            addresses[name] = f"{site.hosts[name]}:{service['ports'][0]['port']}"
            mount_volumes(site, name, pods[name], manifests["ConfigMap"], secrets)
            site.launch(name, *commands[name])
        # Nothing orders the Job before the pods.
        site.run("migrate", *commands["migrate"])
        token = site.run("runner", ["token"], commands["runner"][1]).stdout.strip()
        site.await_ready()

        for name in addresses:
            for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                probe = pods[name]["containers"][0][kind]["grpc"]
                address = f"{site.hosts[name]}:{probe['port']}"
                assert health_of(address, probe.get("service", "")) == SERVING

        config, runner = site.config_of("runner"), pods["runner"]
        pause_s = runner["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        stopping_s = pause_s + config.runner.drain_s + LAST_COMMITS_S
        assert runner["terminationGracePeriodSeconds"] > stopping_s

        async with Client(addresses["runner"], token, tls=tls) as client:
            await work(client, model, site.workspace)
        assert await workspace_of_sync(addresses["sync"], token, tls) == config.workspace
        with psycopg.connect(database_url) as connection:
            advertised = connection.execute("select address from runner").fetchall()
        assert advertised == [(addresses["runner"],)]
        assert site.run("prune", *commands["prune"]).stderr == "deleted 0 sessions\n"
        await site.stop()
