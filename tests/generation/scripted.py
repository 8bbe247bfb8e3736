"""Hand-built models whose next token depends only on its position, so a test can script them."""

import json

import numpy as np
import onnx
import soundfile
from onnx import numpy_helper
from tokenizers import Tokenizer, models

RATE = 16000
WORDS = [f"w{number}" for number in range(40)]
CONTROL = ["end", "start", "en", "de", "translate", "transcribe", "no_speech", "untimed"]
STAMPS = [f"{number / 50:.2f}" for number in range(51)]
TOKENS = {word: id for id, word in enumerate([*WORDS, *CONTROL, *STAMPS])}
_LENGTH = 64


def save_graph(path, text, **arrays):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]> g ' + text)
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    onnx.save(model, path)


def save_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def scores_of(script):
    """A step is a word, or a dict of words and their scores. After the last comes the end."""
    table = np.full((_LENGTH, len(TOKENS)), -30, np.float32)
    steps = script.split() if isinstance(script, str) else script
    for row, step in zip(table, [*steps, *["end"] * _LENGTH], strict=False):
        for word, score in ({step: 0} if isinstance(step, str) else step).items():
            row[TOKENS[word]] = score
    return table


def whisper(folder, loud, soft=()):
    """A Whisper of 1 s windows. It follows one script for `tone(..., LOUD)`, and one for softer."""
    folder.mkdir(exist_ok=True)
    save_graph(
        folder / "encoder_model.onnx",
        "(float[b, 16, 100] input_features) => (float[b, 1, 1] last_hidden_state) "
        "{ last_hidden_state = ReduceMax(input_features, axes) }",
        axes=np.array([1, 2]),
    )
    save_graph(
        folder / "decoder_model.onnx",
        f"""(int64[b, t] input_ids, float[b, s, 1] encoder_hidden_states)
        => (float[b, t, {len(TOKENS)}] logits) {{
            ones = Clip(input_ids, one, one)
            positions = CumSum<exclusive = 1>(ones, one)
            is_loud = Greater(encoder_hidden_states, level)
            if_loud = Gather(loud, positions)
            if_soft = Gather(soft, positions)
            logits = Where(is_loud, if_loud, if_soft)
        }}""",
        one=np.array(1),
        level=np.array(1, np.float32),
        loud=scores_of(loud),
        soft=scores_of(soft),
    )
    tokenizer = Tokenizer(models.WordLevel(TOKENS))
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_json(
        folder,
        config={"max_target_positions": _LENGTH},
        preprocessor_config={
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": 16,
            "chunk_length": 1,
        },
        generation_config={
            "decoder_start_token_id": TOKENS["start"],
            "eos_token_id": TOKENS["end"],
            "no_timestamps_token_id": TOKENS["untimed"],
            "lang_to_id": {f"<|{code}|>": TOKENS[code] for code in ("en", "de")},
            "task_to_id": {task: TOKENS[task] for task in ("translate", "transcribe")},
        },
    )
    return folder


LOUD, SOFT, FAINT = 0.9, 0.02, 0.002


def tone(seconds, peak=LOUD):
    return peak * np.sin(np.arange(round(seconds * RATE)) * 0.3)


def sound_file(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), RATE)
    return path
