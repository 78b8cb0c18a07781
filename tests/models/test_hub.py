import fnmatch
import json
import shutil

from baton.hub import model_folder


def test_the_files_that_an_index_names_are_downloaded_and_no_other_weights(tmp_path, monkeypatch):
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshots" / "c0ffee"
    remote.mkdir(), snapshot.mkdir(parents=True)
    listed = {"a": "model-00001-of-00001.safetensors", "b": "mtp[0].safetensors"}
    for name in ("config.json", "model-stale.safetensors", "consolidated.safetensors", *listed.values()):
        (remote / name).write_text("{}")
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    revisions = []

    def snapshot_download(name, revision, allow_patterns):
        revisions.append(revision)
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert model_folder("someone/model", with_weights=True) == snapshot
    assert {path.name for path in snapshot.glob("*.safetensors")} == set(listed.values())
    assert revisions == [None, "c0ffee"]  # or an upload in between would mix two revisions
