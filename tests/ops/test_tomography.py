import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pymc_inverse import ops
from tests.ops.cases import estimate_orders, evaluate, seeded


def compute_centers(pixel_count):
    return (np.arange(pixel_count) + 0.5) / pixel_count


@seeded
@given(shape=st.lists(st.integers(2, 5), min_size=2, max_size=3))
def test_lengths_match_clipping_each_ray_to_each_pixel(shape):
    starts, ends = np.random.default_rng(0).uniform(-0.3, 1.3, (2, 12, 1, len(shape)))
    corners = np.indices(shape).reshape(len(shape), -1).T
    crossings = (np.array([corners, corners + 1])[:, None] / shape - starts) / (ends - starts)
    entry_fraction = crossings.min(axis=0).max(axis=-1).clip(0, 1)
    exit_fraction = crossings.max(axis=0).min(axis=-1).clip(0, 1)
    expected = (exit_fraction - entry_fraction).clip(0) * np.linalg.norm(ends - starts, axis=-1)
    matrix = ops.ray_matrix([compute_centers(n) for n in shape], starts, ends)
    np.testing.assert_allclose(matrix.toarray(), expected, atol=1e-13)


def test_rays_along_edges_and_through_corners_are_counted_once():
    starts, ends = (
        [[-1, 0.5], [0.25, 2], [0, 0], [1, 0], [0.3, 0.3]],
        [[2, 0.5], [0.25, -1], [1, 1], [1, 1], [0.3, 0.3]],
    )
    result = ops.ray_transform(np.ones((4, 4)), (compute_centers(4),) * 2, starts, ends)
    np.testing.assert_allclose(evaluate(result), [1, 1, np.sqrt(2), 1, 0])


def test_sinogram_of_a_gaussian_converges():
    angles = np.array([0.3, 1.1, 2.5])
    center, sd = np.array([0.55, 0.45]), 0.07
    errors = []
    for pixel_count in 32, 64, 128:
        grid = (compute_centers(pixel_count),) * 2
        image = np.outer(*(np.exp(-((grid[0] - c) ** 2) / (2 * sd**2)) for c in center))
        sinogram = evaluate(ops.ray_transform(image, grid, *ops.parallel_beams(grid, angles, 701)))
        shift = (center - 0.5) @ [np.cos(angles), np.sin(angles)]
        distance = np.sqrt(2) * (compute_centers(701) - 0.5) - shift[:, None]
        exact = np.sqrt(2 * np.pi) * sd * np.exp(-(distance**2) / (2 * sd**2))
        errors.append(np.sqrt(np.mean((sinogram - exact) ** 2)))
    # Constant pixels give first order at least, and more where their errors cancel along a ray.
    assert (estimate_orders(errors) > 1).all()


def test_sources_and_receivers_broadcast():
    sources, receivers = np.array([[0, 0.2], [0, 0.9]]), np.array([[1, 0.1], [1, 0.5], [1, 0.7]])
    times = ops.ray_transform(
        np.full((3, 3), 2), (compute_centers(3),) * 2, sources[:, None], receivers
    )
    distances = np.linalg.norm(sources[:, None] - receivers, axis=-1)
    np.testing.assert_allclose(evaluate(times), 2 * distances)


def test_invalid_geometry_raises():
    grid = (compute_centers(3),) * 2
    with pytest.raises(ValueError, match="No ray crosses"):
        ops.ray_matrix(grid, [[5, 5]], [[6, 5]])
    with pytest.raises(ValueError, match="do not broadcast"):
        ops.ray_matrix(grid, np.zeros((2, 2)), np.ones((3, 2)))
    with pytest.raises(ValueError, match="`detectors`"):
        ops.parallel_beams(grid, [0.0], 2.5)
    with pytest.raises(ValueError, match="two axes"):
        ops.parallel_beams(grid[0], [0.0], 2)
