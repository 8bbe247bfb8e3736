"""Find MLPs by walking back from each linear that could be a down projection."""

from onnxq.tagging.branch import Branch
from onnxq.tagging.flow import LINEAR, PART, Flow, Op, Reader, Value, linear_behind
from onnxq.tagging.residual import find_skip, has_norm
from onnxq.tagging.steps import (
    Place,
    Step,
    after_bias,
    everywhere,
    norm_between,
    only,
    path,
    step_of,
    steps,
)


def find_mlps(flow: Flow) -> list[Branch]:
    downs = [op for op in flow.of_kind(LINEAR) if op.inputs]
    return [branch for down in downs if (branch := _plain(down) or _gated(down))]


def _plain(down: Op) -> Branch | None:
    """down(act(up(m))). Heads and adapters look the same, so the rest of a block must be there."""
    hidden = down.inputs[0]
    up = hidden.value.root.made_by(LINEAR)
    if not up or not up.inputs or not _is_activated(hidden):
        return None
    branch = _new_branch(down, {"mlp_up": up})
    skip = find_skip(branch)
    assert up.use
    if not skip or (up.use.n < up.use.k and not has_norm(branch, skip)):
        return None
    _name_activation(branch, hidden)
    return branch


def _gated(down: Op) -> Branch | None:
    """down(act(gate(m)) * up(m)), with two projections or one that is cut in two."""
    multiply = down.inputs[0].value.root.made_by("Mul")
    if not multiply or len(multiply.inputs) != 2:
        return None
    linear, activated = sorted(multiply.inputs, key=_is_activated)
    gate, up = linear_behind(activated.value.root), linear_behind(linear.value.root)
    if not gate or not up or _is_activated(linear) or not _is_activated(activated):
        return None
    cuts = [reader.value.root.made_by(PART) for reader in multiply.inputs]
    if gate is up and all(cuts):
        branch = _new_branch(down, {"mlp_gate_up": gate})
    elif gate is not up and not any(cuts):
        branch = _new_branch(down, {"mlp_gate": gate, "mlp_up": up})
    else:
        return None
    if not gate.inputs or not up.inputs or not branch.input:
        return None
    _name_activation(branch, activated)
    branch.operators["mul_act"] = multiply
    branch.places |= {
        "mul_act_in1": only(activated),
        "mul_act_in2": only(linear),
        "mul_act_out": everywhere(multiply.outputs[0]),
    }
    return branch


def _new_branch(down: Op, first: dict[str, Op]) -> Branch:
    entries = [reader for linear in first.values() for reader in linear.inputs]
    branch = Branch("mlp", down, down.inputs[0].value, entries=entries, exit=down)
    branch.linears = first | {"mlp_down": down}
    alone = {"mlp_gate": "mlp_act_gate", "mlp_up": "mlp_act_up"}
    branch.name_inputs("mlp_act_sum", {alone[n]: op for n, op in first.items() if n in alone})
    return branch


def _is_activated(reader: Reader) -> bool:
    return Step.ACTIVATE in steps(reader.value)


def _name_activation(branch: Branch, reader: Reader) -> None:
    """The function is all that lies between a projection and its reader, up to any inner norm.

    Its factors and powers (GELU's 0.5, a squared ReLU) are steps of their own.
    """
    start: Value = after_bias(reader.value.root)
    last = next(v for v in reversed(path(reader.value)) if step_of(v) is Step.ACTIVATE)
    norm = norm_between(last, reader.value)
    end: Place = norm.input if norm else only(reader)
    assert last.op
    branch.operators["mlp_gelu"] = last.op
    branch.places |= {"mlp_act_in": everywhere(start), "mlp_act_out": end}
