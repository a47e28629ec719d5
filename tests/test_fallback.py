"""An engine that fails is replaced by `vmap`, with a warning and the right number."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from support import ELLIPSE, Rule, slow

import curvoco as cv
from curvoco.engine import choice, runner
from curvoco.engine.scalar import ScalarEngine, cpu

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's engines")

_heights = itertools.count(1)


@pytest.fixture
def check_run():
    """Simulates a program that no cache holds, checks its regret, and returns its engine."""
    height = 0.5 / next(_heights)
    learner = Rule(lambda x, g, problem: jnp.array([0.0, height]))
    env = cv.envs.Sequence([[0.0, 1.0]] * 3)

    def run(**options):
        result = cv.simulate(learner, env, ELLIPSE, rounds=3, seeds=1, **options)
        assert result["final"].item() == pytest.approx(2 * height + 1.5)
        return result.attrs["engine"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "error", "reason"),
    [
        (choice, "Written", KeyError("num_consts"), "cannot be built.*KeyError.*num_consts"),
        slow(choice, "ScalarEngine", AssertionError(), "cannot be built.*AssertionError"),
        slow(ScalarEngine, "play", TypeError("no bind"), "does not compile.*TypeError: no bind"),
    ],
)
def test_an_error_in_scalar_falls_back_for_that_call(
    monkeypatch, check_run, owner, name, error, reason
):
    def raise_error(*args):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raise_error)
        message = f"learner 'Rule' runs on the slower engine 'vmap': 'scalar' {reason}"
        with pytest.warns(RuntimeWarning, match=message) as warnings:
            assert check_run() == "vmap"
        assert [warning.filename for warning in warnings] == [__file__]
        with pytest.raises(ValueError, match=f"engine 'scalar' cannot run this.*{reason}"):
            check_run(engine="scalar")
    assert check_run() == "scalar"


@pytest.mark.slow
def test_a_renamed_option_of_scalar_falls_back(monkeypatch, check_run):
    monkeypatch.setitem(cpu.ONE_FUNCTION_OPTIONS, "xla_cpu_renamed", 1)
    with pytest.warns(RuntimeWarning, match="slower engine 'vmap'.*xla_cpu_renamed"):
        assert check_run() == "vmap"


@pytest.mark.slow
def test_vmap_compiles_without_a_renamed_option_of_all_engines(monkeypatch, check_run):
    monkeypatch.setitem(runner._OPTIONS["cpu"], "xla_cpu_renamed", 1)
    with pytest.warns(RuntimeWarning, match="xla_cpu_renamed") as warnings:
        assert check_run() == "vmap"
    assert any("compiled without the XLA options" in str(w.message) for w in warnings)
