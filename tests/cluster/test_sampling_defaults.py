"""A checkpoint's generation_config.json decides how real workers sample, unless the request does."""

import shutil

from tests.chat.folders import CASES
from tests.support.served import serve, token_ids

REQUEST = {"prompt": [152, 166, 123, 111, 41, 69], "seed": 1, "max_tokens": 48, "return_token_ids": True}


def test_the_checkpoints_settings_fill_in_what_a_request_leaves_out(tmp_path):
    for folder in "dense", "sampling-defaults":
        shutil.copytree(CASES / "files" / folder, tmp_path, dirs_exist_ok=True)
    with serve(tmp_path, "model.dtype=float32") as served:

        def sample(**fields):
            return token_ids(served.call("/v1/completions", REQUEST | fields))

        assert sample() == sample(temperature=0.5, top_k=5, top_p=0.9)
        assert sample(temperature=1.5) == sample(temperature=1.5, top_k=5, top_p=0.9)
        assert sample() != sample(temperature=1, top_k=0, top_p=1)
