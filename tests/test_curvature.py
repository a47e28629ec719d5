"""Enclosing spheres and uniform convexity."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.spatial import ConvexHull
from support import reference
from zoo import ZOO, drawn

from curvoco import sets

GROUPS = reference("curvature")


def from_vertices(vertices):
    faces = ConvexHull(vertices).equations
    return sets.Polytope(faces[:, :-1], -faces[:, -1])


MAKERS = {
    "rho_ball": lambda c: sets.Ball(len(c["g"]), c["radius"], c["centre"]),
    "rho_ellipsoid": lambda c: sets.Ellipsoid(c["semi_axes"]),
    "rho_box": lambda c: sets.Box(np.negative(c["half_widths"]), c["half_widths"]),
    "rho_simplex": lambda c: sets.Simplex(len(c["g"])),
    "rho_polytope": lambda c: from_vertices(c["vertices"]),
    "rho_lp": lambda c: sets.LpBall(len(c["g"]), c["p"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("group", MAKERS)
def test_reference_spheres(x64, group):
    for case in GROUPS[group]:
        sphere, g = MAKERS[group](case).enclosing_sphere(case["g"]), np.array(case["g"])
        assert sphere.exact and sphere.radius == pytest.approx(case["rho"] or np.inf, rel=1e-8)
        assert sphere.gamma == pytest.approx(case["gamma_star"], abs=1e-8)
        if case["rho"]:
            assert_allclose(
                sphere.center, case["x_star"] + case["rho"] * g / np.linalg.norm(g), atol=1e-7
            )


def radii_through(points, sphere, g):
    away = np.reshape(points - sphere.point, (len(points), -1))
    away = away[np.linalg.norm(away, axis=1) > 1e-3]
    return np.sum(away**2, axis=1) * np.linalg.norm(g) / (2 * away @ g.ravel())


@pytest.mark.parametrize(
    "kind", [kind for kind in ZOO if kind not in ("own", "cut box", "spectral")]
)
@pytest.mark.slow
def test_the_sphere_encloses_the_set_and_no_smaller_one_does(x64, kind):
    rng = np.random.default_rng(0)
    domain = drawn(kind, rng)
    directions = rng.normal(size=(8000, *domain.shape))
    extremes = np.asarray(jax.vmap(domain.minimize_linear)(directions))
    for g in directions[:5]:
        sphere = domain.enclosing_sphere(g)
        needed = radii_through(extremes, sphere, g).max()
        assert sphere.exact == (kind != "cut ellipsoid")
        assert (
            (0.8 if sphere.exact else 0.1) * sphere.radius <= needed <= sphere.radius * (1 + 1e-9)
        )
    assert domain.enclosing_sphere(0 * g).radius == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("p", [1.2, 1.9])
def test_lp_spheres_beyond_the_plane_agree_with_a_general_optimiser(x64, p):
    rng, dim = np.random.default_rng(0), 24
    for g in np.ones(dim), np.r_[1.05, np.ones(dim - 1)], 1 + 0.05 * rng.normal(size=dim):
        sphere = jax.device_get(sets.LpBall(dim, p).enclosing_sphere(-g))

        def shortfall(logs, sphere=sphere, g=g):
            x = np.exp(logs - logs.max())
            return -radii_through(x[None] / np.linalg.norm(x, p), sphere, -g).sum()

        starts = [height * (np.arange(dim) == g.argmax()) for height in (-1.0, 1.0, 3.0, 12.0)]
        needed = -min(minimize(shortfall, start).fun for start in starts)
        assert needed * (1 - 1e-8) <= sphere.radius <= needed * (1 + 2e-3)


def test_flat_spots_of_matrices_survive_a_rotation(x64):
    turn = np.array([[0.6, 0.8], [-0.8, 0.6]])
    assert sets.SchattenBall((2, 2), 1).enclosing_sphere(turn).radius == np.inf
    assert sets.SchattenBall((2, 2), 3).enclosing_sphere(np.outer(*turn)).radius == np.inf


def test_a_users_set_makes_no_claim():
    domain = drawn("own", np.random.default_rng(0))
    assert domain.uniform_convexity is None and "diameter" in domain.upper_bounds
    with pytest.raises(ValueError, match="not known"):
        domain._enclosing_radius(np.ones(4))


@pytest.mark.parametrize("offset", [-0.6, 0.6, 2.0])
def test_a_cut_ball_has_exact_sizes(x64, offset):
    domain = sets.Truncated(sets.Ball(2), [0.0, 2.0], 2 * offset)
    angles = np.linspace(-np.pi / 2, np.arcsin(min(offset, 1)), 1001)
    edge = np.column_stack([np.cos(angles), np.sin(angles)])
    assert domain.upper_bounds == () and domain.contains(domain.center)
    assert domain.diameter == pytest.approx(1.6 if offset < 0 else 2)
    assert domain.circumradius == pytest.approx(np.linalg.norm(edge - domain.center, axis=1).max())


@pytest.mark.slow
def test_the_geometry_of_a_cut_ball_has_derivatives(x64):
    def geometry(radius):
        domain = sets.Truncated(sets.Ball(3, radius), [1, 0.3, 0.2], 0.2)
        return domain.circumradius + domain.enclosing_sphere(np.array([-1.0, 0.5, 0])).radius

    both = jax.jit(jax.value_and_grad(geometry))
    assert_allclose(both(1.0)[1], (both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("case", GROUPS["lp_uniform_convexity"], ids=lambda case: case["p"])
def test_the_constants_of_lp_balls_are_sharp(case):
    p = case["p"]
    for domain in sets.LpBall(2, p), sets.SchattenBall((2, 3), p):
        assert domain.uniform_convexity == pytest.approx((case["kappa"], case["q"], p))
    kappa, q, _ = sets.LpBall(2, p, radius=3).uniform_convexity
    x, y = 3 * np.array([case["x"], case["y"]])
    at_pair = 8 * (3 - np.linalg.norm((x + y) / 2, p)) / np.linalg.norm(x - y, p) ** q
    assert kappa <= at_pair <= 1.003 * kappa


@pytest.mark.parametrize("p", [1.3, 2, 5])
def test_schatten_balls_are_as_convex_as_they_claim(p):
    def size(matrices):
        return np.linalg.norm(np.linalg.svd(matrices, compute_uv=False), p, axis=-1)

    rng, (kappa, q, _) = np.random.default_rng(0), sets.SchattenBall((2, 2), p).uniform_convexity
    x, t = rng.normal(size=(20_000, 2, 2)), rng.uniform(size=(20_000, 1, 1))
    x, y = (m / size(m)[:, None, None] for m in (x, x + 0.3 * rng.normal(size=x.shape)))
    room = (1 - size(t * x + (1 - t) * y)) / (np.ravel(t * (1 - t)) / 2 * size(x - y) ** q)
    assert kappa * (1 - 1e-6) <= room.min() <= 1.5 * kappa


def test_the_other_constants():
    assert sets.Ellipsoid([1, 0.5, 2]).uniform_convexity == (0.125, 2, 2)
    assert sets.Ball(3, 4).uniform_convexity.kappa == 0.25
    for domain in sets.LpBall(2, 1), sets.LpBall(2, np.inf), sets.Simplex(3), sets.Box(0, [1, 1]):
        assert domain.uniform_convexity is None
