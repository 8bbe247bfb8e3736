"""Move the work around each Attention node into it.

- A key and value that are `Concat(past, new)` become its past inputs and present outputs.
- Inputs and output become [batch, sequence, heads × size], as the projections give and take them,
  and so does a RotaryEmbedding on the way. That removes the Reshape and Transpose of each.

A node whose surroundings look different is left as it is.
"""

import onnx_ir as ir

_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]


def simplify_attention(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "Attention"]:
        node = _absorb_cache(node)
        if _all_shaped(node) and (merged := _merged_output(node)):
            _merge_heads(node, merged)


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    private = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if private and readers[0].op_type == op_type else None


def _swaps_heads(node: ir.Node) -> bool:
    return list(node.attributes.get_ints("perm", [])) == _SWAP_HEADS_AND_SEQUENCE


def _dims(value: ir.Value | None) -> list:
    return list(value.shape) if value and value.shape else []


def _absorb_cache(node: ir.Node) -> ir.Node:
    query, key, value, mask = node.inputs
    joins = [join for cached in (key, value) if (join := _producer(cached, "Concat"))]
    if len(joins) != 2 or not all(_appends_to_cache(join, node) for join in joins):
        return node
    (past_key, new_key), (past_value, new_value) = (join.inputs for join in joins)
    inputs = [query, new_key, new_value, mask, past_key, past_value]
    fused = ir.node("Attention", inputs, dict(node.attributes), num_outputs=3, name=node.name)
    assert node.graph is not None
    old_outputs = [node.outputs[0], *(join.outputs[0] for join in joins)]
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node, *joins], [fused], old_outputs, fused.outputs
    )
    return fused


def _appends_to_cache(join: ir.Node, reader: ir.Node) -> bool:
    return (
        len(join.inputs) == 2
        and join.attributes.get_int("axis") in (2, -2)
        and tuple(join.outputs[0].consumers()) == (reader,)
    )


def _all_shaped(node: ir.Node) -> bool:
    """Whether the head count and head size of the query, key and value are known."""
    shapes = [_dims(value) for value in node.inputs[:3]]
    return all(len(s) == 4 and isinstance(s[1], int) and isinstance(s[3], int) for s in shapes)


def _merged_output(node: ir.Node) -> ir.Value | None:
    """The node's output after its Transpose and Reshape, if nothing else reads it."""
    swap = _only_reader(node.outputs[0], "Transpose")
    reshape = _only_reader(swap.outputs[0], "Reshape") if swap and _swaps_heads(swap) else None
    if reshape is None:
        return None
    width = _dims(node.inputs[0])[1] * _dims(node.inputs[2])[3]
    return reshape.outputs[0] if _dims(reshape.outputs[0])[2:] == [width] else None


def _merge_heads(node: ir.Node, merged: ir.Value) -> None:
    node.attributes.add(ir.AttrInt64("q_num_heads", _dims(node.inputs[0])[1]))
    node.attributes.add(ir.AttrInt64("kv_num_heads", _dims(node.inputs[1])[1]))
    for index in range(3):
        _merge_input(node, index)
    node.outputs[0].shape = merged.shape
    merged.replace_all_uses_with(node.outputs[0])


def _merge_input(node: ir.Node, index: int) -> None:
    """Replace a [batch, heads, sequence, size] input by its [batch, sequence, width] form."""
    value = node.inputs[index]
    assert value is not None
    batch, heads, sequence, size = _dims(value)
    shape = ir.Shape([batch, sequence, heads * size])

    if (rope := _producer(value, "RotaryEmbedding")) and _only_reader(value, node.op_type):
        rope.attributes.add(ir.AttrInt64("num_heads", heads))
        _merge_input(rope, 0)
        value.shape = shape
        return
    swap = _producer(value, "Transpose")
    if swap and _swaps_heads(swap):
        split = swap.inputs[0]
    else:
        split = _insert(node, "Transpose", [value], perm=_SWAP_HEADS_AND_SEQUENCE)
    reshape = _producer(split, "Reshape")
    if reshape and _dims(reshape.inputs[0])[2:] == [heads * size]:
        node.replace_input_with(index, reshape.inputs[0])
        return
    target = _insert(node, "Constant", [], value_ints=[0, 0, heads * size])
    merged = _insert(node, "Reshape", [split, target])
    merged.shape, merged.type = shape, value.type
    node.replace_input_with(index, merged)


def _insert(before: ir.Node, op_type: str, inputs: list, **attributes: list[int]) -> ir.Value:
    node = ir.node(op_type, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]
