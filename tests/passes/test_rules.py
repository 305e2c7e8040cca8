import pytest

from convlib import ConvlibError
from convlib.passes.quantize.rules import Rule, assign

NAMES = {name: [name] for name in ("layers.1.mlp.up_proj", "layers.11.mlp.up_proj", "lm_head")}


def chosen(*rules):
    return {name: str(rule) for name, rule in assign([Rule.parse(rule) for rule in rules], NAMES).items()}


def test_a_pattern_matches_whole_parts_and_the_first_rule_wins():
    assert chosen("layers.1=8", "up_*=keep") == {
        "layers.1.mlp.up_proj": "layers.1=8",
        "layers.11.mlp.up_proj": "up_*=keep",
    }


def test_a_table_and_text_give_the_same_rule():
    assert Rule.parse({"pattern": "a", "bits": 6, "group_size": 32}) == Rule.parse("a = bits=6, group_size:32")
    assert Rule.parse({"pattern": "a", "keep": True}) == Rule.parse("a=keep")


@pytest.mark.parametrize(
    ("rules", "message"), [(["head=8"], "matches nothing"), (["*=8", "lm_head=4"], "earlier rules")]
)
def test_a_rule_that_decides_nothing_is_an_error(rules, message):
    with pytest.raises(ConvlibError, match=message):
        chosen(*rules)
