"""transformers.js and onnxruntime-web, in headless Chromium."""

import json
import shutil

import numpy as np
import pytest

import onnxq
from tests.hosts.outside.browser import run_module
from tests.hub_models import tiny_tokenizer
from tests.needs import need

TEXTS = ["A small model reads a short text", "Its weights"]
# In the browser no activation is rounded. If none is here either, no near tie can part the two.
VARIANTS = {
    "symmetric": {"symmetric": True, "compute": "float"},
    "narrow": {"bits": 3, "block_size": "channel", "compute": "float"},
    "wide": {"bits": 8, "compute": "float"},
}
MORE = """
const texts = %s, replies = {}, continued = {};
for (const name of %s) {
  const write = await pipeline("text-generation", name);
  const turns = [{ role: "user", content: texts[0] }];
  replies[name] = (await write(turns, { max_new_tokens: 8 }))[0].generated_text.at(-1).content;
  write.tokenizer.padding_side = "left";
  const batch = write.tokenizer(texts, { padding: true });
  const ids = await write.model.generate({ ...batch, max_new_tokens: 8 });
  continued[name] = ids.tolist().map((row) => row.slice(-8).map(Number));
}
const pooled = (await embed(texts, { pooling: "cls", normalize: true })).tolist();
export default { reply: reply.generated_text.at(-1).content, replies, continued, pooled };
"""


@pytest.mark.filterwarnings("ignore:.*has no 3-bit weights")
@pytest.mark.usefixtures("checked")
def test_a_chat_and_an_embedder_run(recipe, site):
    chromium, web = need(shutil.which("chromium"), "Chromium"), recipe("transformers.js")
    web.prepare()
    for name, options in VARIANTS.items():
        onnxq.rewrite("smol", name, host="web", check=False, **options)
    result = run_module(chromium, site, web.code + MORE % (json.dumps(TEXTS), list(VARIANTS)))

    assert result["reply"]
    np.testing.assert_allclose(
        result["pooled"], onnxq.Embedder("minilm/web").encode(TEXTS), atol=0.02
    )
    for name in VARIANTS:
        options = {"max_new_tokens": 8, "cache": "model"}
        reply = onnxq.generate(name, TEXTS[0], **options)["token_ids"]
        assert result["replies"][name] == tiny_tokenizer().decode(reply, skip_special_tokens=True)
        alone = [onnxq.generate(name, text, chat=False, **options)["token_ids"] for text in TEXTS]
        assert result["continued"][name] == alone
