"""Images in prompts and conversations, on a tiny Gemma 3, whose image tokens see each other."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import onnxq
from onnxq import InputError, OnnxqWarning
from onnxq.decoding.vision import VisionEncoder
from tests.generation.test_chat import model_folder, run
from tests.vision_language import exported, greedy_tokens, picture, prompt_inputs

FAMILY, QUESTION = "gemma3", "A small model"
OPTIONS = {"max_new_tokens": 4, "threads": 1, "logprobs": True}
FIRST, SECOND = picture(70, 50), picture(40, 60)


@pytest.fixture(scope="module")
def folder():
    return exported(FAMILY).folder


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "first.png", tmp_path / "second.png"
    for image, path in zip((FIRST, SECOND), paths, strict=True):
        image.save(path)
    return paths


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each image that a vision encoder is run on."""
    calls, real = [], VisionEncoder.features
    monkeypatch.setattr(VisionEncoder, "features", lambda *a: calls.append(1) or real(*a))
    return calls


def is_same(first, second):
    """A random model may write the same tokens for two images, but not with the same scores."""
    return first["token_ids"] == second["token_ids"] and np.allclose(
        first["logprobs"], second["logprobs"], atol=1e-5
    )


def turn(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


@pytest.mark.parametrize("images", [[], [FIRST], [FIRST, SECOND]], ids=len)
def test_the_answer_is_that_of_transformers(folder, images):
    result = onnxq.generate(folder, QUESTION, image=images, max_new_tokens=8)
    inputs = prompt_inputs(FAMILY, QUESTION, images)
    assert result["token_ids"] == greedy_tokens(exported(FAMILY).model, inputs, 8)
    assert result["prompt_tokens"] == inputs["input_ids"].numel()
    assert result["images"] == len(images)


def test_every_form_of_an_image_gives_one_answer(folder, files):
    path, content = files[0], files[0].read_bytes()
    encoded = base64.b64encode(content).decode()
    prompts = [
        *({"prompt": QUESTION, "image": each} for each in (FIRST, path, str(path), content)),
        {"text": QUESTION, "images": [path]},
        {"messages": turn({"type": "image"}), "image": path},
        *(turn({"type": "image", key: str(path)}) for key in ("image", "path", "url")),
        turn({"type": "image", "base64": encoded}),
        turn({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        [{"role": "user", "content": QUESTION, "images": [path]}],
    ]
    other, first, *rest = onnxq.generate_many(folder, [QUESTION, *prompts], **OPTIONS)
    assert not is_same(other, first)
    assert all(is_same(first, each) for each in rest)


def test_a_photo_is_read_as_a_viewer_shows_it(folder):
    def saved(image, format, **options):
        image.save(buffer := io.BytesIO(), format, **options)
        return buffer.getvalue()

    exif, grey = Image.Exif(), FIRST.convert("L")
    exif[0x0112] = 6  # to be turned clockwise
    turned = saved(FIRST.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    clear, white = FIRST.convert("RGBA"), FIRST.copy()
    clear.paste((9, 9, 9, 0), (0, 0, 30, 50))
    white.paste("white", (0, 0, 30, 50))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    pairs = [
        (turned, FIRST),
        (Image.open(io.BytesIO(turned)), FIRST),
        (saved(clear, "PNG"), white),
        (saved(FIRST.convert("CMYK"), "TIFF"), FIRST),
        (saved(deep, "PNG"), grey.convert("RGB")),
        (saved(grey, "PNG"), grey.convert("RGB")),
    ]
    records = [{"prompt": QUESTION, "image": image} for pair in pairs for image in pair]
    results = onnxq.generate_many(folder, records, **OPTIONS)
    assert all(map(is_same, results[::2], results[1::2]))


def test_two_images_never_share_a_cached_prefix(folder):
    images = [FIRST, SECOND, SECOND, FIRST]
    alone = [onnxq.generate(folder, QUESTION, image=image, **OPTIONS) for image in images[:2]]
    assert not is_same(*alone)
    records = [{"prompt": QUESTION, "image": image} for image in images]
    for batch_size in (1, 4):
        results = onnxq.generate_many(folder, records, batch_size=batch_size, **OPTIONS)
        assert all(map(is_same, results, [*alone, *reversed(alone)]))
        assert [result["new_images"] for result in results] == [1, 1, 0, 0]


def test_a_chat_encodes_an_image_once_and_keeps_it_as_it_was(folder, files, encoded):
    frame, chat = files[0], onnxq.Chat(folder, **OPTIONS)
    first = chat.send(QUESTION, image=frame)
    shutil.copyfile(files[1], frame)  # as a camera does
    chat.send("reads", image=frame)
    frame.unlink()
    last = chat.send("and guesses")
    assert len(encoded) == 2
    assert (last["images"], last["new_images"]) == (2, 0)
    assert last["reused_tokens"] >= first["prompt_tokens"]

    plain = json.loads(json.dumps(chat.messages[:-1], default=str))
    assert plain[0]["content"][0] == {"type": "image", "image": str(frame)}
    plain[0]["content"][0]["image"], plain[2]["content"][0]["image"] = FIRST, SECOND
    assert is_same(last, onnxq.generate(folder, plain, **OPTIONS))

    chat.messages[0]["content"][0]["image"] = plain[0]["content"][0]["image"] = SECOND
    del chat.messages[-2:]
    assert is_same(chat.send("and guesses"), onnxq.generate(folder, plain, **OPTIONS))


def test_without_a_template_the_text_may_say_where_an_image_goes(folder):
    texts = QUESTION, f"<start_of_image>\n{QUESTION}", f"{QUESTION}<start_of_image>"
    ahead, marked, behind = onnxq.generate_many(folder, texts, image=FIRST, chat=False, **OPTIONS)
    assert is_same(ahead, marked) and not is_same(ahead, behind)


def test_a_bad_image_fails_alone_with_its_cause(folder, files, tmp_path):
    (tmp_path / "notes.jpg").write_text("no image")
    (tmp_path / "cut.png").write_bytes(files[0].read_bytes()[:300])
    causes = {
        "no such image file": {"image": tmp_path / "absent.jpg"},
        "not a regular file": {"image": tmp_path},
        "notes.jpg: it is not in an image format": {"image": tmp_path / "notes.jpg"},
        "cut.png: it cannot be read": {"image": tmp_path / "cut.png"},
        "fetches no URL": {"image": "https://example.invalid/cat.jpg"},
        "not in base64": {"image": "data:image/png;base64,a"},
        "a path, a file's bytes or a PIL image": {"image": 3},
        "names none": {"messages": turn({"type": "image"})},
        "places for 1 images; got 2": {"messages": turn({"type": "image"}), "image": files},
        "type 'video'; the model reads only text and images": {"messages": turn({"type": "video"})},
    }
    records = [{"prompt": QUESTION} | record for record in (*causes.values(), {"image": FIRST})]
    with pytest.warns(OnnxqWarning):
        *failed, good = onnxq.generate_many(folder, records, **OPTIONS)
    for cause, result in zip(causes, failed, strict=True):
        assert cause in result["error"]
    assert good["images"] == 1


def test_a_model_of_text_refuses_an_image(tmp_path):
    with pytest.raises(InputError, match="reads only text"):
        onnxq.generate(model_folder(tmp_path), QUESTION, image=FIRST)


def test_the_commands_take_images(folder, files, tmp_path, monkeypatch, capsys):
    def printed(command, *arguments, stdin=""):
        words = [command, folder, *arguments, "-n", 4, "--logprobs", "--json"]
        code, output = run(words, io.TextIOWrapper(io.BytesIO(stdin.encode())), monkeypatch, capsys)
        assert code == 0, output.err
        return json.loads(output.out)

    expected = onnxq.generate(folder, QUESTION, image=files, **OPTIONS)
    assert is_same(
        expected, printed("generate", QUESTION, "--image", files[0], "--image", files[1])
    )

    # A file's paths lead from its own folder, which is not the current one.
    record = {"prompt": QUESTION, "image": [file.name for file in files]}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(record) + "\r\n", "utf-8-sig")
    (result,) = printed("generate", "--prompts", tmp_path / "prompts.jsonl")["results"]
    assert is_same(expected, result)
    parts = ({"type": "image", "path": file.name} for file in files)
    (tmp_path / "messages.json").write_text(json.dumps(turn(*parts)))
    assert is_same(expected, printed("generate", "--messages", tmp_path / "messages.json"))

    chat = printed("chat", "--image", files[0], stdin=f"/image '{files[1]}'\n{QUESTION}\nreads\n")
    assert is_same(expected, chat["turns"][0])
    assert [each["new_images"] for each in chat["turns"]] == [2, 0]


def test_a_published_folder_has_its_graphs_one_level_down(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "hub")
    graphs = tmp_path / "hub" / "onnx"
    graphs.mkdir()
    for file in list(graphs.parent.glob("*.onnx*")):
        shutil.copyfile(file.rename(graphs / file.name), graphs / f"{file.stem}_q4{file.suffix}")
    expected = onnxq.generate(folder, QUESTION, image=FIRST, **OPTIONS)
    for model in (graphs.parent, graphs, graphs / "decoder_model_merged_q4.onnx"):
        assert is_same(expected, onnxq.generate(model, QUESTION, image=FIRST, **OPTIONS))

    summary = onnxq.rewrite(graphs.parent, tmp_path / "small", bits=8)
    assert summary["output_bytes"] < summary["input_bytes"] / 2
    assert onnxq.generate(tmp_path / "small", QUESTION, image=FIRST, **OPTIONS)["images"] == 1

    (tmp_path / "small" / "embed_tokens.onnx").unlink()
    with pytest.raises(InputError, match=r"lacks embed_tokens.onnx"):
        onnxq.generate(tmp_path / "small", QUESTION)
