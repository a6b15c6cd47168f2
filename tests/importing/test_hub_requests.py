"""What is asked of the hub. Its real client talks to a mock that lives in this process."""

import hashlib
import json
import logging

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.importing.test_hub import VIT, assert_gives, transformers_folder, write
from veles_lite import import_model
from veles_lite.cli import main
from veles_lite.error import BadFormatError, LoaderError
from veles_lite.importing.hub import libraries

httpx = getattr(_http, "httpx2", None) or _http.httpx
COMMIT = "a" * 40
RESNET = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}


class Hub:
    """Serves `folder` as owner/model, and notes the path of every request."""

    def __init__(self, folder):
        self.folder, self.requests, self.status_of_listing = folder, [], 200

    def __call__(self, request):
        self.requests.append(path := request.url.path)
        if path.startswith("/api/models/owner/model/tree"):
            files = [
                {"type": "file", "path": x.name, "size": 1, "oid": COMMIT} for x in self.folder.iterdir()
            ]
            return (
                httpx.Response(status, json=files)
                if (status := self.status_of_listing) == 200
                else httpx.Response(status)
            )
        file = self.folder / path.rpartition("/")[2]
        if not (path.startswith("/owner/model/resolve/") and file.is_file()):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        content = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)

    def strangers(self):
        return [path for path in self.requests if "stranger" in path or "kernels" in path]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock, client = Hub(tmp_path / "served"), _http.default_client_factory()
    client._transport, client._mounts = httpx.MockTransport(mock), {}
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", client)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: client)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    return mock


def change_config(folder, **settings):
    write(folder, None, config=json.loads((folder / "config.json").read_text()) | settings)


LOADING = {
    "attn_implementation": "stranger/kernels",
    "_attn_implementation_internal": "stranger/kernels",
    "experts_implementation": "flash_attention_2",
    "trust_remote_code": True,
    "auto_map": {"AutoModel": "stranger/code--own.Model"},
    "use_kernels": True,
    "use_pretrained_backbone": True,
    "transformers_weights": "other.bin",
    "a_future_key": ["stranger/anything"],
}


def test_no_key_that_fetches_code_gets_through_at_any_depth():
    plain = {"kernel_size": 3, "pretrained_window_sizes": [0], "id2label": {"0": "AC/DC"}}
    config = plain | LOADING | {"vision_config": plain | LOADING, "layers": [plain | LOADING]}
    assert libraries._sanitized(config, "it") == plain | {"vision_config": plain, "layers": [plain]}


def test_a_config_that_names_code_makes_no_request_for_it(hub):
    module, folder = transformers_folder(hub.folder, "ViTForImageClassification", **VIT)
    change_config(folder, **LOADING)
    assert_gives(import_model("owner/model"), module, (32, 32))
    assert hub.requests and not hub.strangers() and not constants.HF_HUB_OFFLINE


def test_a_library_cannot_ask_the_hub_of_its_own_accord(hub):
    import transformers

    config = {"model_type": "upernet", "backbone": "stranger"}
    transformers.UperNetConfig.from_dict(dict(config))
    assert hub.strangers()  # The library alone does ask.
    hub.requests.clear()
    write(hub.folder, {}, config=config)
    with pytest.raises(BadFormatError, match="transformers cannot make"):
        import_model("owner/model")
    assert hub.requests and not hub.strangers()


def test_the_log_says_when_a_name_goes_to_the_hub(hub, caplog):
    transformers_folder(hub.folder, "ResNetModel", {"size": 32}, **RESNET)
    with caplog.at_level(logging.INFO, "veles_lite"):
        import_model("owner/model"), import_model("owner/model")
    said = [(each.levelname, each.message) for each in caplog.records if each.name == "veles_lite"]
    assert [level for level, text in said if "owner/model is no local" in text] == ["WARNING", "INFO"]


@pytest.mark.parametrize("command", [["predict", "runs/pets", "cat.jpg"], ["inspect", "runs/pets"]])
def test_a_missing_model_is_reported_as_a_missing_folder(command, hub, capsys):
    assert main(command) == 2
    assert "error: There is no file or folder runs/pets" in capsys.readouterr().err


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_listing_is_reported_unless_the_cache_has_all(status, hub, tmp_path):
    transformers_folder(hub.folder, "ResNetModel", {"size": 32}, **RESNET)
    hub.status_of_listing = status
    with pytest.raises(LoaderError, match=str(status)):
        import_model("owner/model")
    hub.status_of_listing = 200
    signature = import_model("owner/model").signature
    hub.status_of_listing = status
    assert import_model("owner/model").signature == signature
    for name in ("model.safetensors", "preprocessor_config.json"):
        (cached,) = (tmp_path / "cache").rglob(name)
        cached.rename(aside := cached.with_name("aside"))
        with pytest.raises(LoaderError, match=str(status)):
            import_model("owner/model")
        aside.rename(cached)
