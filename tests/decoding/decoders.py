"""Small decoders written by hand, in the forms that our rewrite and onnxruntime-genai give."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from onnxq.model.interface import Interface
from onnxq.running.runtime import session

VOCABULARY, WIDTH, ROPE_ROWS = 320, 32, 200
_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "ai.onnxq": 1]>'
_OURS = "ai.onnxq.Attention <heads = 2, kv_heads = 1, head_size = 16, causal = {causal}>"

# Each form's shared nodes, and its attention.
FORMS = {
    "ours": (
        """column = Unsqueeze(position_ids, two)
        places = Cast<to = 1>(column)
        angles = Mul(places, frequencies)
        cosines = Cos(angles)
        sines = Sin(angles)""",
        _OURS.format(causal=1) + '(qkv{n}, "", "", {pasts}, attention_mask, "", cosines, sines)',
    ),
    "tables": (
        "",
        _OURS.format(causal=1)
        + '(qkv{n}, "", "", {pasts}, attention_mask, "", cos, sin, position_ids)',
    ),
    # A mask that the rewrite could not prove causal stays a bias.
    "bias": (
        """counts = CumSum(attention_mask, one)
        keys = Unsqueeze(counts, middle)
        queries = Unsqueeze(position_ids, outer)
        ahead = Sub(keys, queries)
        hidden = Greater(ahead, one)
        bias = Where(hidden, lowest, zero)""",
        _OURS.format(causal=0) + '(qkv{n}, "", "", {pasts}, "", bias, cos, sin, position_ids)',
    ),
    "genai": (
        """count = ReduceSum<keepdims = 0>(attention_mask, ones)
        last = Sub(count, one)
        lengths = Cast<to = 6>(last)
        shape = Shape(attention_mask)
        width = Gather(shape, one)
        total = Cast<to = 6>(width)""",
        "com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>"
        '(qkv{n}, "", "", {pasts}, lengths, total, cos, sin)',
    ),
    # Positions that come from the past's length, which a roomy cache would falsify.
    "measured": (
        """before = Shape<start = 2, end = 3>(past_0_key)
        every = Equal(input_ids, input_ids)
        each = Cast<to = 7>(every)
        steps = CumSum<exclusive = 1>(each, one)
        places = Add(steps, before)""",
        _OURS.format(causal=1) + '(qkv{n}, "", "", {pasts}, attention_mask, "", cos, sin, places)',
    ),
    # A node besides attention reads the cache, so that has to be carried from step to step.
    "peeking": (
        """sum = ReduceSum<keepdims = 0>(past_0_value)
        nothing = Mul(sum, zero)
        cosines = Add(cos, nothing)""",
        _OURS.format(causal=1)
        + '(qkv{n}, "", "", {pasts}, attention_mask, "", cosines, sin, position_ids)',
    ),
}

_LAYER = """
    normed{n} = LayerNormalization(x{n}, gain)
    qkv{n} = MatMul(normed{n}, in{n})
    mixed{n}, present_{n}_key, present_{n}_value = {attention}
    out{n} = MatMul(mixed{n}, back{n})
    x{after} = Add(x{n}, out{n})
"""


def _weights(loudness):
    random = np.random.default_rng(0)

    def normal(*shape, scale=0.2):
        return (random.standard_normal(shape) * scale).astype(np.float32)

    frequencies = (0.4 ** np.arange(8)).astype(np.float32)
    angles = np.arange(ROPE_ROWS, dtype=np.float32)[:, None] * frequencies
    weights = {"table": normal(VOCABULARY, WIDTH), "head": normal(WIDTH, VOCABULARY)}
    for n in range(2):
        weights |= {f"in{n}": normal(WIDTH, 64), f"back{n}": normal(WIDTH, WIDTH) / loudness}
        weights[f"in{n}"][:, 48:] *= loudness
    integers = {"one": 1, "ones": [1], "two": [2], "middle": [1, 2], "outer": [1, 3]}
    return weights | {
        **{name: np.int64(value) for name, value in integers.items()},
        **{"zero": np.float32(0), "lowest": np.float32(-1e9), "gain": 1 + normal(WIDTH)},
        **{"frequencies": frequencies, "cos": np.cos(angles), "sin": np.sin(angles)},
    }


def decoder(form, loudness=1, ending="logits = MatMul(normed, head)", shared=None):
    """Two layers. `loudness` scales the values up, and their product back down.

    `shared` replaces the form's own nodes before the layers.
    """
    attention, shared = FORMS[form][1], shared or FORMS[form][0]
    caches = [f"{n}_{part}" for n in range(2) for part in ("key", "value")]
    layers = ""
    for n in range(2):
        node = attention.format(n=n, pasts=f"past_{n}_key, past_{n}_value")
        layers += _LAYER.format(n=n, after=n + 1, attention=node)
    body = f"""{shared}
        x0 = Gather(table, input_ids) {layers}
        normed = LayerNormalization(x2, gain)
        {ending}"""
    inputs = ["int64[b, s] input_ids", "int64[b, t] attention_mask"]
    inputs += ["int64[b, s] position_ids"] * ("position_ids" in body)
    inputs += [f"float[b, 1, p, 16] past_{name}" for name in caches]
    outputs = [f"float[b, s, {VOCABULARY}] logits"]
    outputs += [f"float[b, 1, t, 16] present_{name}" for name in caches]
    model = parser.parse_model(
        f"{_HEADER} g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"
    )
    used = {name for node in model.graph.node for name in node.input}
    for name, value in _weights(loudness).items():
        if name in used:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def save_encoder_decoder(folder):
    """Three graphs, whose decoders attend to the source and then are `decoder("measured")`."""
    encoder = parser.parse_model(
        f"""{_HEADER} g (int64[b, n] input_ids) => (float[b, n, {WIDTH}] last_hidden_state) {{
            last_hidden_state = Gather(table, input_ids) }}"""
    )
    crossing = """own = Gather(table, input_ids) turned = Transpose<perm = [0, 2, 1]>({keys})
        scores = MatMul(own, turned) weights = Softmax(scores) seen = MatMul(weights, {keys})
        x0 = Add(own, seen)"""
    starting = """present_encoder = Tanh(encoder_hidden_states) batch = Shape<end = 1>(input_ids)
        rest = Constant<value_ints = [1, 0, 16]>() empty = Concat<axis = 0>(batch, rest)"""
    graphs = {"encoder_model": encoder}
    for role, keys in (("decoder_model", "present"), ("decoder_with_past_model", "past")):
        model = graphs[role] = decoder("measured")
        graph, nodes = model.graph, crossing.format(keys=f"{keys}_encoder")
        shape = ["b", "n", WIDTH]
        graph.input[1].name = "decoder_attention_mask"
        for node in graph.node:
            node.input[:] = [n.replace("attention_mask", graph.input[1].name) for n in node.input]
        if keys == "present":
            nodes += (
                " "
                + starting
                + "".join(f" {p.name} = ConstantOfShape(empty)" for p in graph.input[2:])
            )
            del graph.input[2:]
            graph.output.append(helper.make_tensor_value_info("present_encoder", 1, shape))
        source = "encoder_hidden_states" if keys == "present" else "past_encoder"
        graph.input.append(helper.make_tensor_value_info(source, 1, shape))
        graph.node.remove(next(node for node in graph.node if node.output == ["x0"]))
        graph.node.extend(parser.parse_graph(f"g () => () {{ {nodes} }}").node)
    encoder.graph.initializer.append(numpy_helper.from_array(5 * _weights(1)["table"], "table"))
    for role, model in graphs.items():
        onnx.save(model, folder / f"{role}.onnx")
    return folder


def whole_answer(folder, source, ids):
    """Every token's logits from one run of the encoder and one of the decoder without a past."""
    encoder, first = (
        session(folder / f"{r}_model.onnx", threads=1) for r in ("encoder", "decoder")
    )
    (hidden,) = encoder.run(None, {"input_ids": [source]})
    feeds = {"input_ids": [ids], "decoder_attention_mask": np.ones((1, len(ids)), np.int64)}
    return first.run(["logits"], feeds | {"encoder_hidden_states": hidden})[0][0]


def assert_answers(loop, folder, tolerance=1e-4):
    """Sources of several lengths, past the cache's first size."""
    for length, opening in ((9, 1), (4, 3)):
        source, ids = text(length, seed=length), text(70)
        expected = whole_answer(folder, source, ids)
        loop.begin(ids[:opening], source=loop.encode([source]))
        for at in range(opening, len(ids)):
            assert_close(loop.logits(), expected[at - 1], tolerance)
            loop.append([ids[at]])


def save(model, folder):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def text(length, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, length).tolist()


def whole_run(model, ids):
    """Every token's logits from one run of the graph as it is, with an empty cache."""
    feeds = Interface(model.graph).tokens.feeds([ids])
    return session(model, threads=1).run(["logits"], feeds)[0][0]


def count_runs(loop):
    """The shape of the ids of each run from now on."""
    shapes, run = [], loop.steps.run

    def counted(first, rows, ids, scored):
        shapes.append(np.shape(ids))
        return run(first, rows, ids, scored)

    loop.steps.run = counted
    return shapes


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_follows(loop, model, prompt, tolerance=1e-4):
    """Through chunks of a prompt, then single steps past the cache's first size."""
    ids = text(80)
    expected = whole_run(model, ids)
    loop.begin(ids[:prompt])
    for at in range(prompt, len(ids)):
        assert_close(loop.logits(), expected[at - 1], tolerance)
        assert loop.greedy() == loop.logits().argmax()
        loop.append([ids[at]])


# What a vision-language model's decoder adds to a form: its nodes, and its inputs.
_SEEING = {
    "plain": ("ours", None, {}),
    "published": ("genai", None, {}),
    "grid": (
        "ours",
        """numbers = Cast<to = 1>(position_ids)
        places = Transpose<perm = [1, 2, 0]>(numbers)
        angles = MatMul(places, sections)
        cosines = Cos(angles)
        sines = Sin(angles)""",
        {"position_ids": [3, "b", "s"]},
    ),
    # The tokens of an image see the next token too, if that is an image's.
    "both ways": (
        "bias",
        FORMS["bias"][0].replace(
            "hidden = Greater(ahead, one)",
            """past = Sub(attention_mask, attention_mask)
            padded = Concat<axis = 1>(past, token_type_ids)
            start = Shape<start = 1>(token_type_ids) end = Shape<start = 1>(padded)
            every = Slice(padded, start, end, ones)
            key_types = Unsqueeze(every, middle) query_types = Unsqueeze(token_type_ids, outer)
            both = Mul(key_types, query_types)
            reach = Add(both, one)
            hidden = Greater(ahead, reach)""",
        ),
        {"token_type_ids": ["b", "s"]},
    ),
}
SEEING_FORMS = tuple(_SEEING)


def save_vision_language(folder, name):
    """An embedding and a decoder that reads embeddings. The vision encoder is never run."""
    form, shared, ports = _SEEING[name]
    model, table = decoder(form, shared=shared), _weights(1)["table"]
    graph = model.graph
    lookup = next(node for node in graph.node if node.output == ["x0"])
    lookup.CopyFrom(helper.make_node("Identity", ["inputs_embeds"], ["x0"]))
    graph.input[0].CopyFrom(helper.make_tensor_value_info("inputs_embeds", 1, ["b", "s", WIDTH]))
    for value in [value for value in graph.input if value.name in ports]:
        graph.input.remove(value)
    graph.input.extend(helper.make_tensor_value_info(port, 7, ports[port]) for port in ports)
    if name == "grid":  # each frequency follows one of the three positions
        sections = (np.arange(8) % 3 == np.arange(3)[:, None]) * _weights(1)["frequencies"]
        graph.initializer.append(numpy_helper.from_array(sections, "sections"))
    # Its opset is older, and its table has the name of one of the decoder's weights.
    embedding = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 13]>
        g (int64[n, m] input_ids) => (float[n, m, {WIDTH}] inputs_embeds) {{
            inputs_embeds = Gather(head, input_ids) }}"""
    )
    embedding.graph.initializer.append(numpy_helper.from_array(table, "head"))
    graphs = {"vision_encoder": embedding, "embed_tokens": embedding, "decoder_model_merged": model}
    for role, each in graphs.items():
        onnx.save(each, folder / f"{role}.onnx")
    return model, table
