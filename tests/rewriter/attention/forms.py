"""One attention block, in the spellings that exporters use. Its weights quantize without loss."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests import graphs

WIDTH, TABLE_ROWS = 64, 96
MICROSOFT = "com.microsoft"
PASTS, PRESENTS = ("past.key", "past.value"), ("present.key", "present.value")
SWAP = [0, 2, 1, 3]


def _same_segment(b, own, slot, age):
    ours = b.op("Slice", "attention_mask", b.shape(b.past), b.shape(b.total), [1])
    return b.op("Equal", b.op("Reshape", ours, [0, 1, -1, 1]), b.flags())


# Conditions on a query and a key, most of which hold on every short text with a mask of 0 and 1.
MASK_QUIRKS = {
    "chunks": lambda b, own, slot, age: b.op("Equal", b.op("Div", own, 30), b.op("Div", slot, 30)),
    "strides": lambda b, own, slot, age: b.op("Less", b.op("Mod", age, 40), 30),
    "float_window": lambda b, own, slot, age: b.op("Less", b.floats(age), np.float32(29.5)),
    "head_windows": lambda b, own, slot, age: b.op(
        "Less", age, 30 + np.arange(b.form.heads).reshape(-1, 1, 1)
    ),
    "prompt_window": lambda b, own, slot, age: b.op("Less", age, b.op("Add", b.tokens, 30)),
    "sinks": lambda b, own, slot, age: b.op("Or", b.op("Less", age, 30), b.op("Less", slot, 2)),
    "band": lambda b, own, slot, age: b.op("Not", b.op("Equal", age, 30)),
    "strict": lambda b, own, slot, age: b.op("Greater", age, 0),
    "late_rows_blind": lambda b, own, slot, age: b.op("Less", own, 30),
    "by_position": lambda b, own, slot, age: b.op(
        "Less", b.op("Reshape", "position_ids", [0, 1, -1, 1]), 30
    ),
    "segments": _same_segment,
    "flag_three": lambda b, own, slot, age: b.op("Not", b.op("Equal", b.flags(), 3)),
}


@dataclass(frozen=True)
class Form:
    core: str = "matmul"  # or bmm, standard, merged (standard, with three axes), mha or gqa
    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    cache: bool = True
    causal: bool = True
    window: int = 0
    padding: bool = True
    hiding: str = "add"  # or where, fill (Where with its branches swapped) or attribute
    low: float = -3e4  # what a hidden score becomes, or has added
    triangle: str = "ages"  # how causality is spelled; or trilu, joined or table
    real: str = "nonzero"  # how the padding mask is read; or one, positive, gathered or arithmetic
    alibi: bool = False
    softcap: float = 0.0
    sinks: str = ""  # where their column is: last, first, or shifted (last, less the maximum)
    norms: str = ""  # of the heads: any of q and k
    pairs: int = 0  # that RoPE turns
    interleaved: bool = False
    angles: str = (
        "computed"  # or table, wide_table, or RotaryEmbedding's: node, node_table, contrib
    )
    packed: bool = False
    opset: int = 23
    dtype: type = np.float32
    quirk: str = ""  # something that the fused op does not compute, or only with a bias


def draw(seed):
    """A random form that ONNX Runtime can run."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    core = ("matmul", "bmm", "standard", "merged", "mha", "gqa")[seed % 6]
    heads, kv_heads, size = pick((4, 4, 16), (4, 2, 16), (4, 1, 32), (6, 2, 16), (2, 2, 48))
    opset = pick(23, 24) if core in ("standard", "merged") else pick(11, 13, 17, 23)
    cache = pick(True, True, False)
    causal = cache or pick(True, False)
    form = Form(
        core=core,
        heads=heads,
        kv_heads=heads if core == "mha" else kv_heads,
        size=size,
        cache=cache,
        causal=causal,
        window=pick(0, 0, 1, 4) if causal else 0,
        padding=pick(True, True, False),
        hiding=pick("add", "where", "fill" if "mm" in core or "mul" in core else "attribute"),
        alibi=pick(False, False, False, True),
        softcap=pick(0.0, 0.0, 2.0) if core != "mha" else 0.0,
        norms=pick("", "", "qk", "q", "k"),
        pairs=pick(0, size // 2, size // 2, 8),
        interleaved=pick(False, True),
        angles=pick("computed", "table", "contrib", *("node", "node_table") * (opset >= 23)),
        packed=pick(False, True),
        opset=opset,
        dtype=pick(np.float32, np.float32, np.float16),
    )
    if core == "gqa":
        return replace(form, cache=True, causal=True, padding=True, alibi=False)
    return replace(form, hiding="add") if form.alibi and core != "matmul" else form


def build(form):
    return Block(form).model()


def feeds(form, mask, tokens, pasts=None, seed=0, first_position=0):
    """For the last `tokens` columns of a mask."""
    batch = len(mask)
    positions = (
        np.maximum(np.cumsum(mask, axis=1) - 1, 0)[:, mask.shape[1] - tokens :] + first_position
    )
    given = {"x": graphs.normal(batch, tokens, WIDTH, seed=seed, dtype=form.dtype)}
    given |= {"attention_mask": mask, "position_ids": np.ascontiguousarray(positions)}
    if form.cache:
        shape = (batch, form.kv_heads, mask.shape[1] - tokens, form.size)
        made_up = [graphs.normal(*shape, seed=seed + i + 1, dtype=form.dtype) for i in range(2)]
        given |= zip(PASTS, pasts or made_up, strict=True)
    return given


class Block:
    def __init__(self, form):
        self.form, self.nodes, self.constants = form, [], []
        self.numbers = itertools.count()
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(form.dtype))

    def op(self, op, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = outputs or [f"{op}_{next(self.numbers)}"]
        self.nodes.append(helper.make_node(op, names, results, f"{op}:{results[0]}", **attributes))
        return results[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.form.dtype) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{next(self.numbers)}"))
        return self.constants[-1].name

    def along(self, op, x, axis, since=13, **attributes):
        """An op whose axes became an input at some opset."""
        if self.form.opset >= since:
            return self.op(op, x, [axis], **attributes)
        return self.op(op, x, axes=[axis], **attributes)

    def cut(self, x, start, end, step=1, axis=-1):
        return self.op("Slice", x, [start], [end], [axis], [step])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def shape(self, *sizes):
        parts = (self.along("Unsqueeze", s, 0) if isinstance(s, str) else [s] for s in sizes)
        return self.op("Concat", *parts, axis=0)

    def rms_norm(self, x, width):
        gain = (1 + graphs.normal(width, seed=width + len(self.nodes)) / 4).astype(np.float64)
        if self.form.opset >= 23:
            return self.op("RMSNormalization", x, gain, epsilon=1e-2)
        x = self.op("Cast", x, to=TensorProto.FLOAT)
        mean = self.along("ReduceMean", self.op("Mul", x, x), -1, since=18)
        root = self.op("Sqrt", self.op("Add", mean, np.float32(1e-2)))
        normed = self.op("Mul", x, self.op("Reciprocal", root))
        return self.op("Mul", gain, self.op("Cast", normed, to=self.element))

    def product(self, x, k, n):
        return self.op(
            "MatMul", x, graphs.ternary(k, n, seed=len(self.nodes), dtype=self.form.dtype)
        )

    def model(self):
        form = self.form
        self.tokens = self.size("x", 1)
        self.pasts = list(PASTS)
        if form.cache and form.core == "bmm":  # as torch joins it to an empty cache
            self.pasts[0] = self.op("Concat", PASTS[0], axis=2)
        self.past = self.size(self.pasts[0], 2) if form.cache else self.constant(0)
        self.total = self.op("Add", self.past, self.tokens)
        self.angles = self.cos_and_sin() if form.pairs and form.core != "gqa" else None
        counts = (form.heads, form.kv_heads, form.kv_heads)
        normed = self.rms_norm("x", WIDTH)
        if form.packed:
            whole = self.product(normed, WIDTH, sum(counts) * form.size)
            ends = np.cumsum([0, *counts]) * form.size
            parts = [self.cut(whole, *ends[i : i + 2]) for i in range(3)]
        else:
            parts = [self.product(normed, WIDTH, count * form.size) for count in counts]
        if form.core == "gqa" and form.packed and not form.norms:
            context = self.grouped(whole, "", "")
        else:
            heads = [self.heads(*given) for given in zip("qkv", parts, counts, strict=True)]
            context = self.attend(*heads)
        self.op("Add", "x", self.product(context, form.heads * form.size, WIDTH), outputs=["y"])
        return self.finish()

    def finish(self):
        form, declare = self.form, helper.make_tensor_value_info
        stream, cached = ["batch", "tokens", WIDTH], ["batch", form.kv_heads, "past", form.size]
        mask_type = TensorProto.FLOAT if form.quirk == "float_mask" else TensorProto.INT64
        inputs = [
            declare("x", self.element, stream),
            declare("attention_mask", mask_type, ["batch", "total"]),
            declare("position_ids", TensorProto.INT64, ["batch", "tokens"]),
            *(declare(name, self.element, cached) for name in PASTS if form.cache),
        ]
        cached[2] = "total"
        outputs = [declare("y", self.element, stream)]
        outputs += [declare(name, self.element, cached) for name in PRESENTS if form.cache]
        if form.quirk == "weights_output":
            outputs.append(declare("weights", self.element, [None] * 4))
        graph = helper.make_graph(self.nodes, "block", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", form.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def tables(self):
        angles = np.arange(TABLE_ROWS)[:, None] * 100.0 ** -np.linspace(0, 1, self.form.pairs)
        return np.cos(angles), np.sin(angles)

    def cos_and_sin(self):
        form = self.form
        if form.angles in ("node_table", "contrib"):
            return [self.constant(table) for table in self.tables()]
        if form.angles == "wide_table":
            return [self.wide_rows(table) for table in self.tables()]
        if form.angles == "table":
            cut = (self.op("Slice", table, [0], [TABLE_ROWS]) for table in self.tables())
            pair = [self.op("Gather", table, "position_ids") for table in cut]
        else:
            positions = self.op("Cast", "position_ids", to=TensorProto.FLOAT)
            frequencies = 100 ** -np.linspace(0, 1, form.pairs, dtype=np.float32)
            if form.quirk == "longrope":
                is_long = self.op("Greater", self.op("ReduceMax", "position_ids", keepdims=0), 30)
                frequencies = self.op("Where", is_long, frequencies / 3, frequencies)
            angles = self.op("Mul", self.along("Unsqueeze", positions, 2), frequencies)
            pair = (self.op("Mul", self.op(op, angles), np.float32(1.25)) for op in ("Cos", "Sin"))
            pair = [self.op("Cast", x, to=self.element) for x in pair]
        if form.angles == "node":
            return pair
        if form.quirk == "halves_part":  # from position 30 on
            late = self.op("Cast", self.op("Div", "position_ids", 30), to=self.element)
            others = [self.op("Add", x, self.along("Unsqueeze", late, 2)) for x in pair]
            return [self.along("Unsqueeze", x, 1) for x in map(self.joined, pair, others)]
        return [self.along("Unsqueeze", self.joined(x, x), 1) for x in pair]

    def wide_rows(self, table):
        """From a table that holds each angle twice, cut to the text's length."""
        wide = table.repeat(2, axis=1) if self.form.interleaved else np.tile(table, 2)
        wide[30:, -1] += self.form.quirk == "halves_part"
        cut = self.op("Slice", wide, [0], self.shape(self.total))
        return self.along("Unsqueeze", self.op("Gather", cut, "position_ids"), 1)

    def joined(self, first, second):
        """The two members of each pair, side by side."""
        if not self.form.interleaved:
            return self.op("Concat", first, second, axis=-1)
        stacked = self.op(
            "Concat", *(self.along("Unsqueeze", x, -1) for x in (first, second)), axis=-1
        )
        leading = self.cut(self.op("Shape", first), 0, -1)
        return self.op("Reshape", stacked, self.op("Concat", leading, [-1], axis=0))

    def rope(self, x, count):
        form, width = self.form, 2 * self.form.pairs
        attributes = {"interleaved": int(form.interleaved), "rotary_embedding_dim": width}
        if form.angles == "contrib":
            attributes |= {"domain": MICROSOFT, "num_heads": count}
            return self.op("RotaryEmbedding", x, "position_ids", *self.angles, **attributes)
        if form.angles.startswith("node"):
            positions = ["position_ids"] * (form.angles == "node_table")
            return self.op("RotaryEmbedding", x, *self.angles, *positions, **attributes)
        turning = x if width == form.size else self.cut(x, 0, width)
        if form.interleaved:
            first, second = (self.cut(turning, start, width, 2) for start in (0, 1))
        else:
            first, second = self.cut(turning, 0, form.pairs), self.cut(turning, form.pairs, width)
        quarter_turn = self.joined(self.op("Neg", second), first)
        terms = map(self.op, ("Mul", "Mul"), (turning, quarter_turn), self.angles)
        turned = self.op("Add", *terms)
        if width == form.size:
            return turned
        return self.op("Concat", turned, self.cut(x, width, form.size), axis=-1)

    def heads(self, role, x, count):
        """[batch, heads, tokens, size]"""
        form = self.form
        x = self.op("Clip", x, -2.5, 2.5) if form.quirk == "clip" else x
        rows = (self.size("x", 0), self.tokens)
        if form.quirk == "blocks":
            rows = (-1, self.op("Min", self.tokens, 20))
        x = self.op("Reshape", x, self.shape(*rows, count, form.size))
        x = self.rms_norm(x, form.size) if role in form.norms else x
        x = self.op("Transpose", x, perm=SWAP)
        x = self.rope(x, count) if self.angles and role != "v" else x
        if form.quirk == "temperature" and role == "q":
            late = self.op("Cast", self.op("Div", "position_ids", 50), to=self.element)
            x = self.op("Mul", x, self.op("Reshape", self.op("Add", late, 1.0), [0, 1, -1, 1]))
        return x

    def merged(self, x, count=None):
        width = (count or self.form.heads) * self.form.size
        shape = self.op("Shape", "x") if self.form.quirk == "blocks" else [0, 0, width]
        return self.op("Reshape", self.op("Transpose", x, perm=SWAP), shape)

    def all_merged(self, query, key, value):
        return self.merged(query), *(self.merged(x, self.form.kv_heads) for x in (key, value))

    def attend(self, *heads):
        form = self.form
        if form.core == "gqa":
            return self.grouped(*self.all_merged(*heads))
        if form.core in ("matmul", "bmm"):
            return self.merged(self.spelled_out(*heads))
        is_attribute = form.hiding == "attribute" and form.causal
        seen = self.seen(causal=form.causal and not is_attribute)
        mask = seen if form.hiding == "where" and form.core != "mha" else self.offsets(seen)
        mask = "" if form.quirk == "blocks" else mask
        outputs = ["context", *PRESENTS] if form.cache else None
        pasts = PASTS if form.cache else ()
        options = {"outputs": outputs, "scale": 0.3}
        if form.core == "mha":
            options |= {"num_heads": form.heads, "unidirectional": int(is_attribute)}
            inputs = (*self.all_merged(*heads), "", "", mask, *pasts)
            return self.op("MultiHeadAttention", *inputs, domain=MICROSOFT, **options)
        options |= {"is_causal": int(is_attribute), "softcap": form.softcap}
        if form.core == "standard":
            return self.merged(self.op("Attention", *heads, mask, *pasts, **options))
        options |= {"q_num_heads": form.heads, "kv_num_heads": form.kv_heads}
        return self.op("Attention", *self.all_merged(*heads), mask, *pasts, **options)

    def grouped(self, query, key, value):
        form = self.form
        counts = self.along("ReduceSum", "attention_mask", 1, keepdims=0)
        lengths = (self.op("Sub", counts, 1), self.size("attention_mask", 1))
        return self.op(
            "GroupQueryAttention",
            *(query, key, value, *PASTS),
            *(self.op("Cast", length, to=TensorProto.INT32) for length in lengths),
            *(self.tables() if form.pairs else ("", "")),
            *(("", "", self.sinks()) if form.sinks else ()),
            outputs=["context", *PRESENTS],
            domain=MICROSOFT,
            num_heads=form.heads,
            kv_num_heads=form.kv_heads,
            local_window_size=form.window or -1,
            softcap=form.softcap,
            do_rotary=int(form.pairs > 0),
            rotary_interleaved=int(form.interleaved),
            smooth_softmax=int(form.quirk == "smooth"),
        )

    def seen(self, causal):
        """[batch or 1, 1, tokens, slots]"""
        form = self.form
        slot = self.op("Range", 0, self.total, 1)
        own = self.op("Reshape", self.op("Range", self.past, self.total, 1), [1, 1, -1, 1])
        age = self.op("Sub", own, slot)
        conditions = [self.is_earlier(age) if causal else self.op("Equal", age, age)]
        if form.quirk in MASK_QUIRKS:
            conditions.append(MASK_QUIRKS[form.quirk](self, own, slot, age))
        if form.window:
            conditions.append(self.op("Less", age, form.window))
        if form.quirk == "triangle":
            local = np.tri(TABLE_ROWS, dtype=bool) & ~np.tri(TABLE_ROWS, k=-60, dtype=bool)
            ends = self.shape(self.total, self.total)
            conditions.append(self.op("Slice", local, self.shape(self.past, 0), ends))
        if form.padding and form.real != "arithmetic":
            conditions.append(self.is_real(slot))
        while len(conditions) > 1:
            conditions.append(self.op("And", conditions.pop(), conditions.pop()))
        return conditions[0]

    def is_earlier(self, age):
        """Whether a key is the query's own or comes before it, in one of the exporters' ways."""
        spelling, by_age = self.form.triangle, self.op("Greater", age, -1)
        if spelling == "ages":
            return by_age
        if spelling == "table":
            table = np.tri(TABLE_ROWS, dtype=bool)[None, None]
            ends = self.shape(self.total, self.total)
            return self.op("Slice", table, self.shape(self.past, 0), ends, [2, 3])

        def ones(*sizes):
            return self.op("Expand", np.float32(1), self.shape(1, 1, *sizes))

        if spelling == "trilu":  # a triangle that ignores the past, which the ages then mend
            later = self.op("Trilu", ones(self.tokens, self.total), 1)
            later = self.op("Mul", later, self.op("Cast", self.op("Not", by_age), to=1))
            return self.op("Equal", later, np.float32(0))
        own = self.op("Trilu", ones(self.tokens, self.tokens), upper=0)
        both = self.op("Concat", ones(self.tokens, self.past), own, axis=3)
        return self.op("Cast", both, to=TensorProto.BOOL)

    def flags(self):
        return self.op("Reshape", "attention_mask", [0, 1, 1, -1])

    def is_real(self, slot):
        if self.form.real == "one":
            return self.op("Equal", self.flags(), 1)
        if self.form.real == "positive":
            return self.op("Greater", self.flags(), 0)
        real = self.op("Cast", "attention_mask", to=TensorProto.BOOL)
        if self.form.real == "nonzero":
            return self.op("Reshape", real, [0, 1, 1, -1])
        row = self.op("Reshape", self.op("Range", 0, self.size("x", 0), 1), [-1, 1, 1, 1])
        flat = self.op("Add", self.op("Mul", row, self.total), slot)
        return self.op("Gather", self.op("Reshape", real, [-1]), flat)

    def floats(self, x):
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def slopes(self):
        slot = self.op("Cast", self.op("Range", 0, self.total, 1), to=self.element)
        return self.op("Mul", slot, np.linspace(0.1, 0.4, self.form.heads)[:, None, None])

    def offsets(self, seen):
        offsets = self.op("Where", seen, np.float32(0), np.float32(self.form.low))
        if self.form.padding and self.form.real == "arithmetic":
            is_padding = self.op("Sub", np.float32(1), self.floats(self.flags()))
            offsets = self.op("Add", offsets, self.op("Mul", is_padding, np.float32(-1e4)))
        offsets = self.op("Cast", offsets, to=self.element)
        return self.op("Add", offsets, self.slopes()) if self.form.alibi else offsets

    def for_each_head(self, x, past, present):
        form, batch = self.form, self.size("x", 0)
        x = self.op("Concat", past, x, axis=-2, outputs=[present]) if form.cache else x
        if form.quirk == "first_slots_dropped":
            x = self.cut(x, -80, 2**62, axis=2)
        spread = self.shape(batch, form.kv_heads, form.heads // form.kv_heads, 1, 1)
        x = self.op("Expand", self.along("Unsqueeze", x, 2), spread)
        return self.op("Reshape", x, [0, form.heads, -1, form.size])

    def spelled_out(self, query, key, value):
        form = self.form
        key, value = map(self.for_each_head, (key, value), self.pasts, PRESENTS)

        def stacked(x):
            if form.core != "bmm":
                return x
            return self.op("Reshape", x, self.shape(-1, self.size(x, 2), self.size(x, 3)))

        def apart(x):
            if form.core != "bmm":
                return x
            return self.op("Reshape", x, self.shape(-1, form.heads, self.tokens, self.size(x, -1)))

        key = self.op("Mul", self.op("Transpose", key, perm=[0, 1, 3, 2]), 0.5)
        scores = self.op("MatMul", stacked(self.op("Mul", 2.0, query)), stacked(key))
        scores = apart(self.op("Div", scores, 4.0))
        if form.softcap:
            capped = self.op("Tanh", self.op("Div", scores, form.softcap))
            scores = self.op("Mul", capped, form.softcap)
        seen = self.seen(form.causal)
        if form.hiding == "add":
            scores = self.op("Add", scores, self.offsets(seen))
        elif form.hiding == "where":
            scores = self.op("Where", seen, scores, form.low)
        else:
            scores = self.op("Where", self.op("Not", seen), form.low, scores)
        if form.alibi and form.hiding != "add":
            scores = self.op("Mul", self.op("Add", self.slopes(), scores), 0.5)
        weights = self.with_sinks(scores) if form.sinks else self.softmax(scores)
        if form.quirk == "squared_weights":
            weights = self.op("Mul", weights, weights)
        return apart(self.op("MatMul", stacked(weights), stacked(value)))

    def softmax(self, scores):
        return self.op("Softmax", scores, axis=3, outputs=["weights"])

    def sinks(self):
        return np.linspace(-1, 3, self.form.heads)

    def with_sinks(self, scores):
        """As GPT-OSS: one more column of scores, which is cut off again after the Softmax."""
        form, sinks = self.form, self.sinks().reshape(1, -1, 1, 1)
        if form.quirk == "far_sinks":
            sinks = sinks + form.low
        if form.quirk == "token_sinks":
            late = self.op("Cast", self.op("Div", "position_ids", 30), to=self.element)
            sinks = self.op("Add", sinks, self.op("Reshape", late, [0, 1, -1, 1]))
        width = 2 if form.quirk == "two_sinks" else 1
        column = self.op("Expand", sinks, self.shape(self.size("x", 0), 1, self.tokens, width))
        is_first = form.sinks == "first"
        joined = self.op("Concat", *((column, scores) if is_first else (scores, column)), axis=-1)
        if form.quirk == "scaled_sinks":
            joined = self.op("Mul", joined, 0.5)
        if form.sinks == "shifted":
            axis = 2 if form.quirk == "column_maximum" else -1
            joined = self.op("Sub", joined, self.along("ReduceMax", joined, axis, since=18))
        if is_first != (form.quirk == "other_column_dropped"):
            return self.cut(self.softmax(joined), width, 2**62)
        return self.cut(self.softmax(joined), 0, -width)
