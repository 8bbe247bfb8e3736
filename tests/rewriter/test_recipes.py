import tomllib

import pytest

import onnxq
from onnxq import InputError
from onnxq.rewriter.recipes import make_settings
from onnxq.rewriter.settings import parse_size
from tests import graphs

RECIPE = """\
version = 1
block_size = 64
act_bits = 6

[[rule]]
sites = "mlp"
act_group = 16

[[rule]]
sites = ["mlp_down", "attn_v@1"]
bits = 8

[[rule]]
sites = "te_like@1"
act_format = "e4m3"

[[rule]]
sites = "mlp_down@1"
bits = 4
block-size = 16

[[rule]]
sites = "attn_k@0"
skip = true
"""


def write(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "recipe.toml"
    path.write_bytes(text.encode(encoding))
    return path


def formats(summary):
    found = {site: entry["format"] for entry in summary["weights"] for site in entry["sites"]}
    return found | {f"{e['site']}@{e['layer']}": e["format"] for e in summary["activations"]}


def test_later_rules_win(tied_llama, tmp_path):
    summary = onnxq.rewrite(tied_llama, recipe=write(tmp_path, RECIPE), dry_run=True)
    expected = {
        "attn_q@0": "4-bit asymmetric, block 64",
        "lm_head": "8-bit symmetric, block 64",
        "mlp_down@0": "8-bit symmetric, block 64",
        "attn_v@1": "8-bit symmetric, block 64",
        "mlp_down@1": "4-bit asymmetric, block 16",
        "mlp_act_in@0": "int6, per 16",
        "mlp_act_in@1": "e4m3, per 16",
        "attn_q_in@1": "e4m3, per token",
        "attn_q_in@0": None,
        "attn_k@0": None,
    }
    assert {site: formats(summary).get(site) for site in expected} == expected
    assert "excluded" in [entry["reason"] for entry in summary["skipped"]]


def test_flags_win_over_the_recipes_options_and_exclusion_over_its_rules(tied_llama, tmp_path):
    recipe = write(tmp_path, RECIPE)
    found = formats(
        onnxq.rewrite(tied_llama, recipe=recipe, block_size=32, exclude="attn_v", dry_run=True)
    )
    assert found["attn_q@0"].endswith("32") and found["mlp_down@1"].endswith("16")
    assert "attn_v@1" not in found


def test_a_weight_rule_turns_no_activation_site_on(tied_llama, tmp_path):
    recipe = write(tmp_path, '[[rule]]\nsites = "all"\nbits = 8')
    summary = onnxq.rewrite(tied_llama, recipe=recipe, dry_run=True)
    assert {entry["bits"] for entry in summary["weights"]} == {8} and not summary["activations"]


def test_a_rule_for_one_end_of_a_tied_table_decides_for_both(tied_llama, tmp_path):
    recipe = write(tmp_path, '[[rule]]\nsites = "lm_head"\nbits = 4')
    assert formats(onnxq.rewrite(tied_llama, recipe=recipe, dry_run=True))["embed"].startswith(
        "4-bit"
    )


def test_the_metadata_is_a_recipe_for_the_same_file(tied_llama, tmp_path):
    options = {"recipe": write(tmp_path, RECIPE), "symmetric": True, "clip_percentile": 99.5}
    first = graphs.rewrite(tied_llama, tmp_path / "a" / "m.onnx", **options).model
    metadata = {entry.key: entry.value for entry in first.metadata_props}
    assert metadata["onnxq.version"] == onnxq.__version__
    assert tomllib.loads(metadata["onnxq.settings"])["target"] == "onnxq"
    recipe = write(tmp_path, metadata["onnxq.settings"])
    assert graphs.rewrite(tied_llama, tmp_path / "b" / "m.onnx", recipe=recipe).model == first


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    expected = make_settings({}, write(tmp_path, RECIPE))
    assert make_settings({}, write(tmp_path, RECIPE.replace("\n", newline), encoding)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "# blok_size = 1\nblok_size = 32",
            "line 2: unknown key 'blok_size'. Did you mean 'block_size'",
        ),
        (
            '[[rule]]\nsites = "linear"\nbits = 8\n[[rule]]\nsites = "embed"\nbits = 7',
            "line 6: bits must",
        ),
        ('bits = 4\n\n[[rule]]\nsites = "linear"\n  "bitz" = 8', "line 5: unknown key 'bitz'"),
        ('rule = [\n{sites = "linear"},\n{sites = "embed", x = 1},\n]', "line 3: unknown key 'x'"),
        ('\n[[rules]]\nsites = "linear"', "line 2: unknown key 'rules'. Did you mean 'rule'"),
        ('[rule]\nsites = "linear"', r"line 1: start each rule with \[\[rule\]\]"),
        ("\n[[rule]]\nbits = 8", "line 2: a rule needs its sites"),
        ('[[rule]]\nsites = "linear"\ntarget = "ort"', "line 3: .* whole model"),
        ('[[rule]]\nsites = "mlp_dwn"', "line 2: .*'mlp_down'"),
        ('[[rule]]\nsites = "mlp_down@9"', "line 1: .*matches nothing"),
        ('[[rule]]\nsites = "te_like"\nbits = 4', "line 1: .*'act_bits'"),
        ('symmetric = "yes"', "line 1: 'symmetric' must be of type bool"),
        ("symmetric = true\nasymmetric = true", "line 2: .* a second time"),
        ("bits = ", "not valid TOML.*"),
        ("version = 2", "version 2"),
    ],
)
def test_a_bad_recipe_names_its_line(tied_llama, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        onnxq.rewrite(tied_llama, recipe=write(tmp_path, text), dry_run=True)


def test_sizes():
    sizes = ["106MB", "1.5 GB", "2MiB", "300k", 77]
    assert list(map(parse_size, sizes)) == [106_000_000, 1_500_000_000, 2 << 20, 300_000, 77]
    for bad in ("", "MB", "0", "-3MB", "1,5GB"):
        with pytest.raises(InputError, match="cannot read the size"):
            parse_size(bad)
