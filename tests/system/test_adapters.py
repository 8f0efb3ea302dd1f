"""LoRA adapters and storageUris, from the manifest to the answer."""

import pytest

from serve.weights.fetch import link_all
from tests.manifests.builders import account
from tests.testbed import models, vllm
from tests.testbed.product import QUICK, manifest, up, write
from tests.testbed.rig import echo
from tests.testbed.waiting import free_port


async def test_an_adapter_is_routed_by_its_own_name_to_the_oldest_service_that_claims_it(rig):
    def handler_for(name):
        async def answer(request):
            response = await echo(request)
            response.headers["content-type"] = f"application/json; service={name}"
            return response

        return answer

    await rig.publish(
        await rig.route(
            handler_for("hidden"), name="hidden", adapters=["sql"], claims_adapter_names=False
        ),
        await rig.route(handler_for("old"), name="old", adapters=["sql"]),
        await rig.route(handler_for("sql"), name="sql", adapters=["default/old/sql"]),
    )
    for model, service, upstream_model in [
        ("sql", "old", "sql"),
        ("default/old/sql", "old", "sql"),
        ("default/hidden/sql", "hidden", "sql"),
        ("default/sql", "sql", "sql"),
    ]:
        answer = await rig.ask(model=model)
        assert answer.headers["content-type"].endswith(f"={service}")
        assert answer.json()["body"]["model"] == upstream_model
    listed = [card["id"] for card in (await rig.http.get("/v1/models")).json()["data"]]
    assert listed[:5] == ["hidden", "default/hidden/sql", "old", "sql", "default/sql"]
    assert (await rig.http.get("/v1/models/sql")).json()["id"] == "sql"


def test_a_mount_inside_another_writes_nothing_into_the_cache(tmp_path):
    for name in ("base/config.json", "base/lora/own/a", "base/lora/sql/hidden", "sql/b"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    before, linked = set((tmp_path / "base").rglob("*")), tmp_path / "linked"
    for _ in range(2):  # a restarted container finds the links of its first start
        link_all({linked / "lora/sql": tmp_path / "sql", linked: tmp_path / "base"})
    assert (linked / "config.json").exists()
    assert (linked / "lora/own/a").exists()
    assert [item.name for item in (linked / "lora/sql").iterdir()] == ["b"]
    assert set((tmp_path / "base").rglob("*")) == before


@pytest.mark.heavy
def test_an_adapter_s_name_wakes_a_service_and_a_new_one_is_offered_once_it_works(tmp_path):
    def write_service(*names):
        args = [QUICK, "--lora-modules", *(f"{name}=s3://b/{name}" for name in names)]
        return write(tmp_path / "m.yaml", manifest(minReplicas=0, model={"args": args}))

    def ask(model):
        return system.http.post(
            "/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 2}
        )

    def offers_chat():
        assert ask("sql").json()["model"] == "sql"
        return "chat" in [card.id for card in system.openai.models.list()]

    with up(write_service("sql"), "--engine=synthetic") as system:
        assert ask("sql").json()["model"] == "sql"
        assert ask("chat").status_code == 404
        write_service("sql", "chat")
        system.wait_until(offers_chat, "the new adapter to be listed")
        assert ask("chat").json()["model"] == "chat"


@pytest.mark.slow
def test_vllm_answers_with_adapters_that_are_pulled_with_a_secret_s_keys(
    s3_server, tiny_model, tmp_path
):
    bucket = s3_server.new_bucket()
    bucket.put_folder("repository/hf", tiny_model)
    sql, chat = (
        bucket.put_folder(name, models.save_adapter(tmp_path / name, seed))
        for seed, name in enumerate(["sql", "chat"])
    )
    args = ["--model_dir=/mnt/models/hf", "--task=text_generation", "--enable_docs_url=True"]
    args += [f"--lora-modules=sql={sql}", "--lora_modules", "chat=/mnt/models/chat", *vllm.FLAGS]
    entries = [{"uri": bucket.uri("repository")}, {"uri": chat, "mountPath": "/mnt/models/chat"}]
    file = write(
        tmp_path / "m.yaml",
        manifest(uri="", model={"args": args}, storageUris=entries),
        account(secrets=["s3"]),
        {"kind": "Secret", "metadata": {"name": "s3"}, "stringData": s3_server.env},
    )
    # Nothing listens at the shell's endpoint, so only the Secret's can have served the pull.
    env = vllm.environment() | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    with up(file, "--engine=vllm", env=env) as system:

        def ready_count_or_problem():
            status = system.status()
            return status.get("ready") or status.get("problem")

        assert system.wait_until(ready_count_or_problem, "the replica to start or to fail") == 1
        assert [card.id for card in system.openai.models.list()] == ["demo", "sql", "chat"]
        texts = {}
        for model in ("demo", "sql", "chat", "default/demo/sql"):
            answer = system.openai.completions.create(model=model, prompt="Hello", max_tokens=16)
            assert answer.model == model.rpartition("/")[2]
            texts[model] = answer.choices[0].text
        assert texts.pop("default/demo/sql") == texts["sql"]
        assert len(set(texts.values())) == 3
        assert s3_server.env["AWS_SECRET_ACCESS_KEY"] not in system.output + str(system.status())
