"""Plugins of the group `rocke.families`, which are loaded on demand."""

import types

import attrs
import pytest

import rocke
from rocke._plugins import Source
from rocke._registry import Registry, using
from rocke.plugin import hookimpl


def plugin(**declared):
    hooks = {f"rocke_{kind}": hookimpl(lambda x=items: x) for kind, items in declared.items()}
    return types.SimpleNamespace(**hooks)


@pytest.fixture
def with_deferred(toy):
    """Gives a registry of the toy plugins and one deferred one, and a list that its loads fill."""

    def make(**declared):
        loads = []
        late = Source("late", lambda: loads.append(1) or plugin(**declared), is_deferred=True)
        return Registry([late, *(Source(x, lambda y=y: y) for x, y in toy.plugins.items())]), loads

    return make


def test_it_is_loaded_once_a_family_is_missed(toy, with_deferred):
    fill = rocke.families()["fill"]
    registry, loads = with_deferred(families=[attrs.evolve(fill, name="late", request=dict)])
    with using(registry):
        rocke.dispatch(fill.conformance.example)
        assert not loads
        assert registry.get("families", "late", "family").request is dict
        assert {*rocke.families()} == {"fill", "late"}
        assert loads == [1]


def test_its_family_yields_to_anothers_of_that_name(with_deferred):
    fill = rocke.families()["fill"]
    registry, _ = with_deferred(families=[attrs.evolve(fill, signature=dict)])
    assert registry.all("families") == [fill]
    with pytest.raises(rocke.PluginError, match="has a family 'fill', so late's is not in use"):
        registry.require_own("fill", dict)


def test_it_may_declare_nothing_else(with_deferred):
    registry, _ = with_deferred(targets=rocke.targets().values())
    assert "may give only families" in next(x.error for x in registry.plugins if x.error)
