"""A decoder that reads embeddings, against one run of its file on inputs that are made here."""

import numpy as np
import pytest

from onnxq import InputError
from onnxq.decoding import Continuation, decode, open_loop, steps
from onnxq.model.bundle import open_bundle
from onnxq.model.image_spans import ImageSpan, grid_positions, image_spans
from onnxq.model.interface import Interface
from onnxq.running.runtime import session
from tests.decoding.decoders import (
    SEEING_FORMS,
    VOCABULARY,
    WIDTH,
    assert_close,
    decoder,
    save_vision_language,
    text,
)
from tests.decoding.pretend_cuda import Card

PLACEHOLDER = VOCABULARY + 3  # past the table, as Gemma 3's may be
GRIDS = [(1, 3, 4), (1, 5, 2)]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(steps, "CHUNK", {"cpu": 9, "cuda": 9})


def prompt(first_seed=0, second_seed=1, lead=5):
    ids = [*text(lead), *[PLACEHOLDER] * 12, *text(3, seed=1), *[PLACEHOLDER] * 10, *text(11, 2)]
    features = [
        np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)
        for seed, count in ((first_seed, 12), (second_seed, 10))
    ]
    return ids, image_spans(ids, PLACEHOLDER, np.concatenate(features), GRIDS)


class Seeing:
    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.model, self.table = save_vision_language(folder, name)
        self.session = session(self.model, threads=1)

    def loop(self, provider="cpu"):
        return open_loop(open_bundle(self.folder), provider, threads=1, cache="model")

    def feeds(self, ids, images):
        is_image = np.array(ids) == PLACEHOLDER
        embeddings = self.table[np.where(is_image, 0, ids)]
        embeddings[is_image] = np.concatenate([image.features for image in images])
        positions = np.arange(len(ids))[None]
        if self.name == "grid":
            positions = grid_positions(images, 0, len(ids))[:, None]
        known = {"inputs_embeds": embeddings[None], "attention_mask": np.ones((1, len(ids)), int)}
        known |= {"position_ids": positions, "token_type_ids": is_image[None].astype(int)}
        empty = np.zeros((1, 1, 0, 16), np.float32)
        return {port.name: known.get(port.name, empty) for port in self.session.get_inputs()}

    def logits(self, ids, images):
        return self.session.run(["logits"], self.feeds(ids, images))[0][0]


@pytest.fixture(scope="module", params=SEEING_FORMS)
def seeing(request, tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("seeing"), request.param)


def test_a_grid_numbers_time_rows_and_columns():
    images = [ImageSpan(2, np.zeros((6, 1)), (1, 2, 3)), ImageSpan(9, np.zeros((2, 1)), (1, 2, 1))]
    assert grid_positions(images, 0, 12).tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 8],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 8],
    ]
    assert grid_positions(images, 4, 6).tolist() == [[2, 2], [2, 3], [4, 2]]


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_batch_with_images_gives_what_whole_runs_do(seeing, provider, monkeypatch):
    card = Card(monkeypatch) if provider == "cuda" else None
    prompts = [prompt(), prompt(0, 2), prompt(3, 1), prompt(lead=20), prompt()]
    texts = [Continuation(ids, 5, logprobs=True, images=images) for ids, images in prompts]
    loop = seeing.loop(provider)
    list(decode(loop, texts, rows=3))
    for each in texts:
        logits = seeing.logits(each.text[:-1], each.images)[len(each.prompt) - 1 :]
        assert each.tokens == logits.argmax(axis=1).tolist()
        expected = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
        assert_close(each.log_probabilities, expected)
    assert [each.reused for each in texts[:3]] == [0, 20, 5]  # up to the first image that differs
    assert loop.steps.cache and loop.inputs.has_fixed_steps == (seeing.name != "both ways")
    if card and seeing.name in ("plain", "published"):
        assert card.sessions[0].replays


@pytest.mark.parametrize("step", [1, 4])
def test_every_token_is_scored_as_in_a_whole_run(seeing, step):
    ids, images = prompt()
    assert_close(seeing.loop().score(ids, step, images=images), seeing.logits(ids, images))


def test_a_later_turn_reuses_equal_images(seeing):
    loop, (ids, images) = seeing.loop(), prompt()
    loop.begin(ids[:18], images=images[:1])
    assert loop.begin(ids, images=prompt()[1]) == 18
    assert_close(loop.logits(), seeing.logits(ids, images)[-1])
    loop.begin(ids[:30], images=images)  # it ends in an image, whose last token is read again
    assert_close(loop.logits(), seeing.logits(ids[:30], images)[-1])
    loop.rewind(18)
    loop.append(ids[18:20] + text(3))
    loop.append([7])
    assert_close(loop.logits(), seeing.logits(loop.tokens, images[:1])[-1])


def test_the_decoders_own_inputs_are_made_for_it(seeing):
    (ids, images), interface = prompt(), Interface(seeing.model.graph)
    embeddings = seeing.table[np.minimum(ids, VOCABULARY - 1)]
    expected = seeing.feeds(ids, images)
    np.testing.assert_equal(interface.embedded_feeds(embeddings, images), expected)
    later = interface.embedded_feeds(embeddings, images, start=30)
    np.testing.assert_equal(later["inputs_embeds"], expected["inputs_embeds"][:, 30:])
    assert interface.feeds({"inputs_embeds": embeddings[None]}).keys() == expected.keys()


def test_images_that_do_not_fit_are_refused(seeing):
    (ids, images), loop = prompt(), seeing.loop()
    with pytest.raises(InputError, match="has 22 image tokens, and its images have 12"):
        image_spans(ids, PLACEHOLDER, images[0].features)
    with pytest.raises(InputError, match="within the prompt"):
        loop.begin(ids[:25], images=images)
    with pytest.raises(InputError, match=r"\[tokens, 32\]; got \[12, 8\]"):
        loop.begin(ids, images=[ImageSpan(5, np.zeros((12, 8)))])
    with pytest.raises(InputError, match="takes no images"):
        open_loop(open_bundle(decoder("ours")), threads=1).begin(ids, images=images)
