"""The installed extension behind berth.torch, on NumPy's arrays. It needs no PyTorch."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from berth import _loss


def block(size):
    return np.empty(size, np.uint8).__dlpack__()


def capsules(count, *arrays):
    padded = arrays + (None,) * (count - len(arrays))
    return [None if x is None else x.__dlpack__() for x in padded]


def batch(tokens, vocabulary):
    random = np.random.default_rng(0)
    hidden = random.standard_normal((tokens, 80), np.float32)[:, 8:72]
    weight = random.standard_normal((vocabulary, 64), np.float32) / 4
    labels = random.integers(vocabulary, size=tokens)
    labels[::3] = -100
    return hidden, weight, labels


def fused(hidden, weight, labels, trained=True, entropy=None, allocate=block, **options):
    """The loss, dX and, for a trained head, dW."""
    shapes = [(), hidden.shape, weight.shape][: 2 + trained]
    results = [np.full(shape, np.nan, np.float32) for shape in shapes]
    outputs = capsules(7, *results) + capsules(1, entropy)
    inputs = capsules(9, hidden, weight, labels)
    _loss.run("linear_cross_entropy", inputs, outputs, 0, 2, allocate, **options)
    return results


def exact(hidden, weight, labels):
    """The loss, dX, dW and each row's entropy."""
    z = hidden.astype(np.float64) @ weight.T
    log_p = z - np.logaddexp.reduce(z, -1, keepdims=True)
    (rows,) = np.nonzero(labels != -100)
    d_z = np.zeros_like(z)
    d_z[rows] = np.exp(log_p[rows]) / len(rows)
    d_z[rows, labels[rows]] -= 1 / len(rows)
    entropy = -(np.exp(log_p) * log_p).sum(-1)
    return -log_p[rows, labels[rows]].mean(), d_z @ weight, d_z.T @ hidden, entropy


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize(("tokens", "vocabulary"), [(14, 9001), (1100, 101)])
def test_the_loss_and_its_gradients_are_numpys(tokens, vocabulary, trained):
    inputs = batch(tokens, vocabulary)
    assert_close(fused(*inputs, trained), exact(*inputs)[: 2 + trained])


def test_huge_logits_do_not_overflow_a_slab_of_the_vocabulary():
    hidden, weight, labels = batch(14, 9001)
    assert_close(fused(hidden, 20 * weight, labels, False), exact(hidden, 20 * weight, labels)[:2])


def test_ignored_rows_have_an_entropy_too():
    inputs, entropy = batch(14, 1001), np.empty(14, np.float32)
    assert_close([*fused(*inputs, entropy=entropy, counted_rows=9), entropy], exact(*inputs))


@pytest.mark.parametrize("trained", [True, False])
def test_scratch_is_the_callers_and_less_than_the_logits(trained):
    sizes = []
    fused(*batch(14, 20_000), trained, allocate=lambda size: sizes.append(size) or block(size))
    assert 0 < sum(sizes) < 14 * 20_000 * 4 / 3


def test_errors_keep_their_type_and_the_next_call_works():
    hidden, weight, labels = inputs = batch(14, 101)

    def no_room(size):
        if size > 1000:
            raise MemoryError("the caller's own")
        return block(size)

    with pytest.raises(MemoryError, match="the caller's own"):
        fused(*inputs, allocate=no_room)
    with pytest.raises(ValueError, match="label 101 at row 0 is outside the vocabulary"):
        fused(hidden, weight, np.full_like(labels, 101))
    with pytest.raises(ValueError, match="weight has elements of float64"):
        fused(hidden, weight.astype(np.float64), labels)
    with pytest.raises(TypeError, match="capsule"):
        _loss.run("cross_entropy", [hidden] * 9, [None] * 8, 0, 1, block)
    assert_close(fused(*inputs), exact(*inputs)[:3])


def test_threads_may_call_at_once():
    batches = [batch(10 + n, 101) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, got in zip(batches, pool.map(lambda x: fused(*x), batches), strict=True):
            assert_close(got, exact(*inputs)[:3])


def test_scaling_by_row_leaves_zeros_alone():
    gradient = np.array([[1, 2], [0, 0], [3, 4]], np.float32)
    _loss.scale(*capsules(2, gradient, np.array([2, np.nan, 1], np.float32)), 0, 1, block)
    assert gradient.tolist() == [[2, 4], [0, 0], [3, 4]]


def test_it_is_not_linked_to_pytorch():
    assert "torch" not in subprocess.check_output(["ldd", _loss.__file__], text=True)


def check_thread_settings():
    """The extension's own OpenBLAS and OpenMP, which another module may share, are found by it."""
    libraries = ctypes.CDLL(_loss.__file__)
    libraries.openblas_set_num_threads(3)
    has_openmp = hasattr(libraries, "omp_set_num_threads")  # oneDNN brings it
    if has_openmp:
        libraries.omp_set_num_threads(3)
    fused(*batch(300, 301))
    assert libraries.openblas_get_num_threads() == 3
    assert not has_openmp or libraries.omp_get_max_threads() == 3


def test_the_first_call_changes_no_thread_setting():
    script = "import test_extension; test_extension.check_thread_settings()"
    subprocess.run([sys.executable, "-B", "-c", script], cwd=Path(__file__).parent, check=True)
