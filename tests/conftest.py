import pytest
import torch

from cute_attn import library

pytest.register_assert_rewrite("support", "serving", "eight_bits", "second_order")

# The shared memory that a block may use decides a card's tiles.
KERNEL_SETS = {
    "sm90": {"variants": "^sm90|mask_gradient|sm80_tangent"},
    "sm80": {"variants": "^sm80"},
    "sm80-163k": {"variants": "^sm80", "shared_kib": 163},
    "sm80-99k": {"variants": "^sm80", "shared_kib": 99},
}
FAMILIES = ["sm80", "sm90"]


def pytest_collection_modifyitems(items):
    """A fault in a barrier hangs inside CUDA, where only another thread can end the test."""
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.timeout(600, method="thread"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_teardown():
    """Parallel workers share one card, so none keeps a large cache."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _on_gpu(names):
    marks = {"sm90": [pytest.mark.gpu, pytest.mark.hopper]}
    return [pytest.param(name, marks=marks.get(name, pytest.mark.gpu)) for name in names]


def _use(name, kernels=None):
    if name == "cpu":
        yield "cpu"
        return
    with library.restricted(**(kernels or KERNEL_SETS[name])):
        yield "cuda"


@pytest.fixture(params=["cpu", *_on_gpu(FAMILIES)])
def device(request):
    """The CPU, then the GPU with each family of kernels."""
    yield from _use(request.param)


@pytest.fixture(params=_on_gpu(FAMILIES))
def gpu(request):
    """The GPU with each family of kernels."""
    yield from _use(request.param)


@pytest.fixture(params=_on_gpu(FAMILIES))
def unfused(request):
    """The GPU with each family's unfused kernels, which plans would pass over at a small size."""
    yield from _use(request.param, {"variants": f"^{request.param}_unfused|mask_gradient"})


@pytest.fixture(params=_on_gpu(KERNEL_SETS))
def any_card(request):
    """The GPU with the tiles of each kind of card."""
    yield from _use(request.param)
