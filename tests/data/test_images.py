import json
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxq
from onnxq.data.images import ImageSamples
from onnxq.model.interface import Interface
from tests.graphs import parsed

PIXELS = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
AS_STORED = {"do_resize": False, "do_rescale": False}
MOMENTS = {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
CROP = {"do_center_crop": True, "crop_size": 24, "resample": 3}


def read(folder, config, shape="b, 3, h, w", kind="float"):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    model = parsed(f"({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")
    samples = ImageSamples(folder / "images", Interface(model.graph), [folder], seed=0)
    return [sample["x"] for sample in samples]


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("ViT", {"size": 32}),
        ("ViT", {"size": {"height": 20, "width": 30}, "resample": 3}),
        ("CLIP", {"size": 31, **CROP}),
        ("Bit", {"size": {"shortest_edge": 33}, **CROP}),
        ("DeiT", {"size": 32, **CROP}),
        ("ConvNext", {"size": 32, "crop_pct": 0.875, "resample": 3}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 3}),
        ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 50}}),
        ("MobileViT", {"size": 31, **CROP}),
        ("Levit", {"size": 24, **CROP}),
        ("Yolos", {"size": {"shortest_edge": 40, "longest_edge": 70}}),
    ],
)
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS.swapaxes(0, 1)], ids=["wide", "tall"])
def test_pixels_are_those_of_transformers(tmp_path, images, kind, config, pixels):
    import transformers

    Image.fromarray(pixels).save(images / "a.png")
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**config, **MOMENTS)
    expected = processor(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
    by_hand = config | MOMENTS | {"feature_extractor_type": f"{kind}FeatureExtractor"}
    for written in (by_hand, json.loads(processor.to_json_string())):
        np.testing.assert_allclose(read(tmp_path, written)[0], expected, atol=1e-5)


def test_a_config_without_a_class_goes_by_the_model_type(tmp_path, images):
    from transformers import MobileViTImageProcessorPil

    Image.fromarray(PIXELS).save(images / "a.png")
    (tmp_path / "config.json").write_text('{"model_type": "mobilevit"}')
    config = {"size": 31, **CROP}
    expected = MobileViTImageProcessorPil(**config)(Image.fromarray(PIXELS))["pixel_values"]
    np.testing.assert_array_equal(read(tmp_path, config)[0], expected)


@pytest.mark.parametrize("is_timm", [False, True])
def test_a_config_without_any_class_is_followed_step_by_step(tmp_path, images, is_timm):
    Image.fromarray(PIXELS).save(images / "a.png")
    config = {"size": {"shortest_edge": 32}, **CROP, **MOMENTS}
    if is_timm:
        timm = {"input_size": [3, 24, 24], "crop_pct": 0.75, "interpolation": "bicubic"}
        timm |= {"mean": MOMENTS["image_mean"], "std": MOMENTS["image_std"]}
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm}))
    resized = np.asarray(Image.fromarray(PIXELS).resize((49, 32), Image.Resampling.BICUBIC))
    expected = (resized[4:28, 12:36] / 255 - MOMENTS["image_mean"]) / MOMENTS["image_std"]
    (actual,) = read(tmp_path, {} if is_timm else config)
    np.testing.assert_allclose(actual[0].transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"size": 8, "do_thumbnail": True}, "it sets do_thumbnail"),
        ({"image_processor_type": "NoSuchImageProcessor"}, "Unrecognized image processor"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "custom code"),
    ],
)
def test_a_processor_that_cannot_be_had_is_refused(tmp_path, images, config, message):
    Image.fromarray(PIXELS).save(images / "a.png")
    with pytest.raises(onnxq.InputError, match=message):
        read(tmp_path, config)


@pytest.mark.parametrize("shape", [(2, 60_000), (60_000, 2), (1500, 2000)])
@pytest.mark.parametrize("kind", ["CLIP", "ViT"])
def test_an_image_takes_memory_for_what_is_used(tmp_path, images, monkeypatch, shape, kind):
    monkeypatch.setattr("onnxq.data.images._MOST_PIXELS", 200_000)
    monkeypatch.setattr("onnxq.data.image_processor._MOST_RESIZED_PIXELS", 200_000)
    height, width = shape
    pixels = np.zeros((*shape, 3), np.uint8)
    pixels[height // 4 : height - height // 4, width // 4 : width - width // 4] = 200
    Image.fromarray(pixels).save(images / "a.png")
    config = {"image_processor_type": f"{kind}ImageProcessor", "do_normalize": False}
    read(tmp_path, config)  # so that the imports are not counted
    tracemalloc.start()
    (actual,) = read(tmp_path, config)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual.shape == (1, 3, 224, 224) and peak < 6e6
    assert actual[0, 0, 112, 112] == pytest.approx(200 / 255)
    assert (actual.min() == 0) == (kind == "ViT" or height == 1500)  # a squeezed one is not cut


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that was held upright marks it
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


def half_clear(path):
    alpha = np.where(GREY < 128, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([PIXELS, alpha])).save(path)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("a.PNG", rotated, PIXELS),
        ("a.png", half_clear, np.where(GREY[..., None] < 128, 255, PIXELS)),
        ("a.bmp", Image.fromarray(GREY).save, np.dstack([GREY] * 3)),
        ("a.gif", Image.fromarray(GREY).convert("P").save, np.dstack([GREY] * 3)),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257).save, np.dstack([GREY] * 3)),
        ("a.Tiff", Image.fromarray(PIXELS).convert("CMYK").save, PIXELS),
        ("really a png.JPG", lambda path: Image.fromarray(PIXELS).save(path, "PNG"), PIXELS),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it(tmp_path, images, name, save, expected):
    save(images / name)
    np.testing.assert_array_equal(read(tmp_path, AS_STORED)[0][0].transpose(1, 2, 0), expected)


def test_stray_and_damaged_files_are_named_and_left_out(tmp_path, images):
    for name in ("cats/a.png", "dogs/b.png", "__MACOSX/c.png", "._d.png", "cut.png"):
        (images / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PIXELS).save(images / name)
    (images / "cut.png").write_bytes((images / "cut.png").read_bytes()[:200])
    (images / "cats" / "loop").symlink_to(images)
    for name in ("labels.csv", "Thumbs.db"):
        (images / name).touch()
    with pytest.warns(onnxq.OnnxqWarning) as caught:
        assert len(read(tmp_path, AS_STORED)) == 2
    strays, damaged = (str(warning.message) for warning in caught)
    assert strays.endswith(": labels.csv") and "cut.png is left out" in damaged


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [
        ("b, 1, h, w", "float", [(1, 1, 8, 8)] * 3),
        ("b, h, w, 3", "uint8", [(1, 8, 8, 3)] * 3),
        ("2, 3, 6, 5", "float", [(2, 3, 6, 5)]),
    ],
)
@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_images_take_the_shape_of_the_input(tmp_path, images, shape, kind, expected):
    for name in "abc":
        Image.fromarray(PIXELS).save(images / f"{name}.png")
    samples = read(tmp_path, {"size": 8}, shape, kind)
    assert [sample.shape for sample in samples] == expected
    assert (samples[0].max() > 1) == (kind == "uint8")


@pytest.fixture
def model(tmp_path):
    proto = parsed(
        """(float[b, 3, 8, 8] pixel_values) => (float[b, 32] logits) {
            flat = Flatten(pixel_values) logits = MatMul(flat, weight) }""",
        weight=(192, 32),
    )
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_a_folder_calibrates_and_compares(tmp_path, images, model):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 8, **MOMENTS}))
    for seed in range(64):  # smooth, so that there is something to learn
        coarse = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(coarse).save(images / f"{seed}.png")
    results = []
    for calibration in (None, images):
        onnxq.rewrite(model, calibration=calibration, bits=4)
        results.append(onnxq.compare(model, tmp_path, images=images))
    assert (results[0]["task"], results[0]["examples"]) == ("classifier", 64)
    assert results[1]["relative_error"] < results[0]["relative_error"] * 0.7


def test_what_is_missing_is_named(tmp_path, images, model):
    (images / "a.heic").touch()
    with pytest.raises(onnxq.InputError, match=r"holds no images .* a\.heic"):
        onnxq.compare(model, model, images=images)
    with pytest.raises(onnxq.InputError, match="is a folder"):
        onnxq.compare(model, model, inputs=images)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(onnxq.InputError, match=r"no preprocessor_config\.json"):
        onnxq.compare(model, model, images=tmp_path / "a.png")
    (tmp_path / "preprocessor_config.json").write_text('{"size": "big"}')
    with pytest.raises(onnxq.InputError, match="cannot follow the preprocessor config"):
        onnxq.compare(model, model, images=tmp_path / "a.png")
