"""A saved state loads completely or raises an error: no key is ignored or silently reset."""

import copy

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.runtime.state import Stateful
from pymc_inverse.sampling.checkpoint.migration import migrate_file
from pymc_inverse.sampling.checkpoint.serialization import deserialize_state, serialize_state
from tests.support import STEPS, parametrize_steps


class Counter(Stateful):
    state_keys = ["count", "first"]
    state_defaults = {"samples": []}

    def __init__(self):
        self.count, self.samples = 0, [1.0]


class WeightedCounter(Counter):
    state_keys = ["weight"]

    def __init__(self):
        super().__init__()
        self.weight = 1.0


def test_declarations_are_inherited():
    counter = WeightedCounter()
    counter.load_state_dict({"count": 2, "weight": 0.5, "first": 7, "samples": [3.0]})
    assert counter.get_state_dict() == {"count": 2, "weight": 0.5, "first": 7, "samples": [3.0]}


def test_missing_key_takes_a_copy_of_its_default():
    counter = Counter()
    counter.load_state_dict({"count": 2})
    counter.samples.append(1.0)
    assert (counter.samples, Counter.state_defaults["samples"]) == ([1.0], [])


def test_key_that_the_constructor_does_not_set_is_required_after_the_start():
    counter = Counter()
    counter.load_state_dict({"count": 2})
    with pytest.raises(ValueError, match=r"Counter lacks the keys \['first'\]"):
        counter.check_started()


def test_undeclared_attribute_cannot_be_saved():
    counter = Counter()
    counter.total = np.ones(2)
    with pytest.raises(TypeError, match=r"Counter\.total is not in state_keys"):
        counter.get_state_dict()


def find_dict_paths(value, path=()):
    if isinstance(value, dict):
        yield path
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from find_dict_paths(part, (*path, key))


def get_nested(value, path):
    return get_nested(value[path[0]], path[1:]) if path else value


def find_optional_keys(cls=Stateful):
    return set(cls.state_defaults).union(*map(find_optional_keys, cls.__subclasses__()))


@parametrize_steps(
    STEPS | {"jump-hmc": lambda **k: pmi.ModeJump(local="hmc", **k)}, quick=["adaptive", "jump"]
)
def test_each_unknown_or_missing_key_of_a_step_is_an_error(make_step):
    with pm.Model() as model:
        pm.Normal("y", pm.math.sinh(pm.Normal("u", shape=2)), 0.5, observed=[1.0, -2.0])
        step = make_step(rng=0)
    point = model.initial_point(0)
    for _ in range(3):
        point, _ = step.step(point)
    template = step.sampling_state
    saved = serialize_state(template)

    def resume(state):
        step.sampling_state = deserialize_state(state, template)
        step.step(point)

    resume(saved)
    np.testing.assert_equal(migrate_file("chain 0", {"step": saved}), {"step": saved})
    for path in [(), *find_dict_paths(saved["progress"], ("progress",))]:
        state = copy.deepcopy(saved)
        get_nested(state, path)["renamed"] = 1.0
        with pytest.raises(ValueError, match=r"unknown keys \['renamed'\]"):
            resume(state)
        for key in get_nested(saved, path).keys() - find_optional_keys():
            if path[-2:] == ("hmc_transitions", 0) and key == "reference":
                continue  # a copy of the mode's entry in `references`
            state = copy.deepcopy(saved)
            del get_nested(state, path)[key]
            with pytest.raises(ValueError, match=rf"lacks the keys \['{key}'\]"):
                resume(state)


def test_nested_transitions_free_their_histories_after_tuning():
    with pm.Model() as model:
        field = pm.Normal("u", 0, pm.LogNormal("s", 0, 0.5), shape=8)
        pm.Normal("y", field, 0.5, observed=np.linspace(-2, 3, 8))
        step = pmi.ParallelTempering(kernel=pmi.PCN, n_replicas=2, rng=0)
    step.setup_chain(np.random.default_rng(0), 3, 1)
    point, _ = step.step(model.initial_point(0))
    histories = [replica.history for replica in step.chain.transition.replicas]
    assert all(history.count for history in histories)
    for _ in range(2):
        point, _ = step.step(point)
    assert [history.rows.size for history in histories] == [0, 0]
