"""What holds on every set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import reference, slow, slow_but
from zoo import ZOO, drawn, random_metric

from curvoco import sets
from curvoco.sets.solvers import general

CASES = reference("projections")["cases"]
CLASSES = {name.casefold(): getattr(sets, name) for name in sets.__all__}
TWINS = "l4", "spectral", "cut box"  # each runs the same searches as another set of the zoo
every_set = pytest.mark.parametrize("kind", ZOO)


@jax.jit
def with_jacobians(domain, points, metric):
    def one(y):
        x, forward = jax.linearize(lambda y: domain.project(y, metric), y)
        eye = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
        (reverse,) = jax.vmap(jax.linear_transpose(forward, y))(eye)
        flat = y.size, y.size
        return x, domain.contains(x), jax.vmap(forward)(eye).reshape(flat).T, reverse.reshape(flat)

    return jax.vmap(one)(points)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_reference_projections(case):
    arguments = dict(case["set"])
    domain = CLASSES[arguments.pop("kind").replace("_", "")](**arguments)
    with jax.enable_x64(case["dtype"] == "float64"):
        y, metric = np.array(case["y"], case["dtype"]), case.get("metric")
        answers = with_jacobians(domain, np.stack([y, 2 * y]), metric and np.array(metric))
    x, inside, *jacobians = (np.asarray(answer)[0] for answer in answers)
    assert inside and x.dtype == y.dtype and np.isfinite(jacobians).all()
    assert_allclose(x, case["x"], rtol=0, atol=case["atol"])
    for jacobian in jacobians if "jacobian" in case else ():
        expected = np.reshape(case["jacobian"], jacobian.shape)
        assert_allclose(jacobian, expected, rtol=0, atol=case["atol"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_but(ZOO, ["ellipsoid", "l1", "box", "simplex", "own"]))
def test_it_agrees_with_a_general_solver(x64, kind):
    cp, rng = pytest.importorskip("cvxpy"), np.random.default_rng(0)
    domain, constraints = ZOO[kind](rng, 1.0)
    x, size = cp.Variable(domain.shape), np.prod(domain.shape)
    for _ in range(3):
        y = 1.5 * rng.normal(size=domain.shape)
        for metric in None, random_metric(rng, size, decades=1):
            root = np.eye(size) if metric is None else np.linalg.cholesky(metric)
            distance = cp.sum_squares(root.T @ cp.vec(x - y, order="C"))
            cp.Problem(cp.Minimize(distance), constraints(cp, x)).solve("CLARABEL")
            assert_allclose(domain.project(y, metric), x.value, atol=1e-3)
        most = cp.Problem(cp.Maximize(cp.sum(cp.multiply(y, x))), constraints(cp, x))
        assert domain.support(y) == pytest.approx(most.solve("CLARABEL"), abs=1e-6)


@pytest.mark.slow
@every_set
@settings(max_examples=12)
@given(st.integers(0, 2**32 - 1), st.sampled_from([None, 1, 4, 8]))
def test_projection_is_feasible_optimal_idempotent_and_non_expansive(x64, kind, seed, decades):
    rng = np.random.default_rng(seed)
    domain = drawn(kind, rng)
    size = np.prod(domain.shape)
    metric = decades and random_metric(rng, size, decades)
    weights, slack = np.eye(size) if metric is None else metric, 1e-13 * 10 ** (decades or 0)
    project = functools.partial(domain.project, metric=metric)
    a, b = rng.normal(size=(2, *domain.shape)) * 10 ** rng.uniform(-1, 2)
    b = np.round(b)  # ties and zeros
    pa, pb = np.asarray(project(a)), np.asarray(project(b))
    for y, x in (a, pa), (b, pb):
        pull = (weights @ (y - x).ravel()).reshape(y.shape)
        assert domain.contains(x)
        assert domain.support(pull) - np.vdot(pull, x) <= slack * (1 + np.linalg.norm(y))
        assert_allclose(project(x), x, rtol=0, atol=slack)
        if (distance := np.linalg.norm(y - x)) > 1e-6 and metric is None:
            assert not domain.contains(x + (y - x) * (1e-9 / distance))
    near, far = (pa - pb).ravel(), (a - b).ravel()
    assert near @ weights @ near <= far @ weights @ far + slack
    interior = (pa + pb + np.asarray(domain.center)) / 3
    assert_allclose(project(interior), interior, rtol=0, atol=slack if kind == "simplex" else 0)
    assert np.linalg.norm(pa - pb) <= domain.diameter * (1 + 1e-12)
    assert np.linalg.norm(pa - domain.center) <= domain.circumradius * (1 + 1e-12)
    assert_array_equal(domain.minimize_linear(0 * a), domain.center)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", slow_but([k for k in ZOO if k not in TWINS], ["ellipsoid", "polytope"])
)
def test_float32_copes_with_any_units_and_any_distance(kind):
    rng = np.random.default_rng(1)
    plain = drawn(kind, np.random.default_rng(0))
    y, metric = 2 * rng.normal(size=plain.shape), random_metric(rng, np.prod(plain.shape), 1)
    for unit in () if kind == "simplex" else (2.0**-100, 2.0**100):
        domain = drawn(kind, np.random.default_rng(0), unit)
        for given_metric, same in (None, None), (metric * unit, metric):
            x = domain.project(y * unit, given_metric)
            assert x.dtype == np.float32 and domain.contains(x)
            assert_allclose(x / unit, plain.project(y, same), atol=2e-5)
        assert_allclose(
            domain.minimize_linear(y / unit) / unit, plain.minimize_linear(y), atol=2e-5
        )
    far = y * (1e38 / np.abs(y).max())
    assert_allclose(plain.project(far), plain.minimize_linear(-y), atol=2e-5)
    towards = (metric @ y.ravel()).reshape(y.shape)
    assert_allclose(plain.project(far, metric), plain.minimize_linear(-towards), atol=2e-5)
    y.flat[0] = np.nan
    for answer in plain.project(y), plain.project(y, metric), plain.minimize_linear(y):
        assert np.isnan(answer).any() and not plain.contains(answer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    slow_but([k for k in ZOO if k not in TWINS], ["ellipsoid", "l4", "polytope"]),
)
def test_derivatives_in_the_point_the_metric_and_the_set(x64, kind):
    rng = np.random.default_rng(2)
    domain = drawn(kind, rng)._prepared(float)  # a user's function then has its numbers as leaves
    y, weights = 1.5 * rng.normal(size=(2, *domain.shape))
    arguments = domain, y, random_metric(rng, y.size, decades=1)
    heading = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), arguments)

    def answers(step):
        domain, y, metric = jax.tree.map(lambda a, b: a + step * b, arguments, heading)
        points = domain.project(y), domain.project(y, metric), domain._minimize_linear(y)
        return jnp.stack([jnp.vdot(weights, x) for x in points])

    @jax.jit
    def both_modes(step):
        values, forward = jax.linearize(answers, step)
        return values, forward(1.0), jax.vmap(jax.linear_transpose(forward, step))(jnp.eye(3))[0]

    differences = (both_modes(1e-6)[0] - both_modes(-1e-6)[0]) / 2e-6
    for derivative in both_modes(0.0)[1:]:
        assert_allclose(derivative, differences, atol=1e-7, rtol=1e-6)


def test_second_derivatives_come_from_the_conditions_too(x64):
    def height(offset):
        return sets.Truncated(sets.Ball(2), [1.0, 0.0], offset).project([3.0, 2.0])[1]

    assert jax.jit(jax.grad(jax.grad(height)))(0.6) == pytest.approx(-(0.8**-3))


def test_a_search_that_is_cut_short_gives_no_answer(x64, monkeypatch):
    monkeypatch.setattr(general, "_MAX_NEWTON_STEPS", 1)
    search = jax.jit(lambda *arguments: general.project_in(*arguments))
    assert np.isnan(search(sets.Ball(2), np.array([3.0, 1]), np.array([[1, 0.9], [0.9, 1]]))).all()


@pytest.mark.parametrize("unit", [2.0**-100, 2.0**100])
def test_extreme_numbers_may_be_constants_of_a_compiled_function(unit):
    y = np.array([0.0, 3 * unit], "f")
    for domain in sets.Ellipsoid([2 * unit, unit]), sets.Box(-unit, [unit, unit]):
        both = jax.jit(lambda y, set=domain: [set.project(y), set.project(y, np.diag([2, 1]))])
        assert_allclose(np.array(both(y)) / unit, [[0, 1], [0, 1]], atol=1e-6)


def test_one_set_serves_both_settings_of_64_bits():
    domain = sets.Ellipsoid([0.1, 0.3])
    kept = jax.jit(lambda y: domain.project(y))
    assert kept(np.array([0.0, 1.0]))[1] == np.float32(0.3)
    with jax.enable_x64(True):
        assert domain.project(np.array([0.0, 1.0]))[1] == pytest.approx(0.3, rel=1e-15)


def test_users_jitted_projection_works_after_a_float64_search():
    upper = np.array([1.0, 2.0])
    own = sets.FromProjection(jax.jit(lambda y: jnp.clip(y, -1, upper)), [0, 0], 4)
    assert_allclose(sets.Truncated(own, [1, 1], 1).center, [-0.25, -0.25])
    assert_allclose(jax.jit(own.project)(np.full(2, 3.0)), upper)


def test_a_users_function_is_read_again_and_compiled_only_if_it_changed(compilations):
    size = 1.0
    domain = sets.FromProjection(lambda y: jnp.clip(y, -size, size), [0.0], 4.0)
    assert domain.minimize_linear([1.0]) == -1
    with compilations() as seen:
        domain.minimize_linear([2.0])
    size = 2.0
    assert domain.minimize_linear([1.0]) == -2 and not seen


@pytest.mark.slow
def test_a_users_bisection_is_differentiated_by_differences(x64):
    def bisected(y):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            over = jnp.maximum(y - middle, 0).sum() > 1
            return jnp.where(over, middle, ends[0]), jnp.where(over, ends[1], middle)

        return jnp.maximum(y - jax.lax.fori_loop(0, 60, halve, (y.max() - 1, y.max()))[0], 0)

    own, simplex = sets.FromProjection(bisected, np.full(3, 1 / 3), 2**0.5), sets.Simplex(3)
    rng = np.random.default_rng(0)
    points, metric = rng.normal(size=(50, 3)), random_metric(rng, 3, decades=4)
    found, expected = (with_jacobians(domain, points, metric) for domain in (own, simplex))
    assert found[1].all()
    assert_allclose(found[0], expected[0], atol=1e-10)
    assert_allclose(found[3], expected[3], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_answers_are_in_the_set(dtype):
    domain, y = sets.Ball(2), jnp.array([3, 4], dtype)
    assert domain.contains(domain.project(y)) and not domain.contains(y / 4.5)


@pytest.mark.slow
def test_two_cuts_may_leave_only_a_chord():
    chord = sets.Truncated(sets.Truncated(sets.Ball(2), [1e-30, 1e-30], 0), [-1, -1], 0)
    x, inside, slopes, _ = with_jacobians(chord, np.array([[0.25, -0.25], [3, 2.5]]), None)
    assert inside.all()
    assert_allclose(x, 2 * [[0.25, -0.25]], atol=1e-6)
    assert_allclose(slopes, 2 * [[[0.5, -0.5], [-0.5, 0.5]]], atol=1e-5)


def test_a_users_norm_has_a_derivative_at_the_centre():
    domain = sets.FromProjection(lambda y: y / jnp.maximum(1, jnp.linalg.norm(y)), [0, 0], 2)
    assert_array_equal(jax.jit(jax.jacrev(domain.project))(jnp.zeros(2)), np.eye(2))


def scale_radially(y):
    return y / jnp.maximum(1, jnp.linalg.norm(y / np.linspace(0.5, 1, y.size)))


def clip_and_scale(y):
    y = jnp.clip(y, -0.3, 0.3)
    return y / jnp.maximum(1, jnp.linalg.norm(y))


@pytest.mark.parametrize(
    ("project", "dim", "message"),
    [
        (scale_radially, 32, "not the nearest point"),
        slow(scale_radially, 2, "not the nearest point"),
        slow(scale_radially, 2000, "not the nearest point"),
        slow(clip_and_scale, 32, "not the nearest point"),
        slow(lambda y: y / jnp.maximum(1, jnp.abs(y).sum()), 32, "not the nearest point"),
        (lambda y: jnp.tanh(y) / 2, 2, "one of its own outputs"),
        (lambda y: jnp.clip(y, -1, 1) * (jnp.abs(y) == jnp.abs(y).max()), 3, "midpoint"),
        (lambda y: jnp.where(y < -1, jnp.nan, 0), 2, "not finite"),
        (lambda y: jnp.clip(y, -1, 1), 2, "diameter is 2, but"),
    ],
)
def test_function_that_is_not_a_projection_is_refused(project, dim, message):
    with pytest.raises(ValueError, match=message):
        sets.FromProjection(project, np.zeros(dim), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "looseness"),
    [
        (sets.Ellipsoid(np.geomspace(1e-3, 1, 32)), 1),
        (sets.Simplex(500), 1000),
        (sets.Ball(3, 1e-2, [1e3, 0, 0]), 1),
        (sets.Box([1e-20, 0], 2e-20), 1),
        (sets.Box([1, 1], 1 + 1e-12), 1e12),
    ],
)
def test_true_projection_is_accepted_at_any_scale(domain, looseness):
    own = sets.FromProjection(domain.project, domain.center, looseness * domain.diameter)
    assert own.shape == domain.shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sets.LpBall(2, 0.5), "p must be at least 1"),
        (lambda: sets.LpBall(2, np.nan), "p must be a number"),
        (lambda: sets.SchattenBall((2, 2), -np.inf), "p must be at least 1"),
        (lambda: sets.SchattenBall(4, 1), r"shape must be \(rows, columns\)"),
        (lambda: sets.Box([0, 2], [1, 1]), r"lower must be at most upper, got 2.0 at index \[1\]"),
        (lambda: sets.Box([0, 0], [1, 1, 1]), "lists of one length"),
        (lambda: sets.Box([0], [np.inf]), "upper must be finite"),
        (lambda: sets.Simplex(2).project([1, 2], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: sets.Truncated(sets.Ball(2), [1, 0], -1.001), "empty: offset is -1.001"),
        (lambda: sets.Truncated(sets.Ball(2), [0, 0], 1), "normal must not be zero"),
        (lambda: sets.Truncated(sets.Ball(2), [1], 1), r"normal has shape \(1,\)"),
        (lambda: sets.Truncated("ball", [1], 1), "domain must be a set"),
        (lambda: sets.FromProjection(np.sort, [0], 1), "written with jax.numpy"),
        (lambda: sets.FromProjection(3, [0], 1), "project must be a Python function"),
        (lambda: sets.FromProjection(jnp.sum, [0, 0], 1), r"project gave shape \(\)"),
        (lambda: sets.FromProjection(jnp.abs, [-1], 1), "center must be in the set"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
