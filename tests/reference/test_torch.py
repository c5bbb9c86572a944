"""berth.torch's losses against PyTorch in float64. They run on each kind of device that is here."""

import subprocess
import sys
from pathlib import Path

import berth
import pytest
import torch
from berth.torch import cross_entropy, linear_cross_entropy, token_log_probs
from torch.nn import functional

GPUS = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2))]
DEVICES = ["cpu", *GPUS[-1:]]
# By relative norm. A 16-bit gradient is rounded as logits, as a result, and again if it is scaled.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
VOCABULARY = 1001
needs_gpu = pytest.mark.skipif(not GPUS, reason="PyTorch sees no GPU")
on_each_device = pytest.mark.parametrize("device", DEVICES)
in_each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def batch(dtype=torch.float32, device="cpu", tokens=40, vocabulary=VOCABULARY, width=64):
    """Views with offsets and strides, and some ignored labels."""
    torch.manual_seed(0)
    hidden = torch.randn(3, tokens + 1, width + 16).to(device, dtype)[:, 1:, 8:-8]
    weight = (torch.randn(vocabulary, width) / width**0.5).to(device, dtype)
    labels = torch.randint(vocabulary, (3, 2 * tokens)).to(device)[:, ::2]
    labels[:, : tokens // 6] = -100
    return hidden.requires_grad_(), weight.requires_grad_(), labels


def error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm())


def exact(x):
    return x if x is None else x.detach().cpu().double().requires_grad_(x.requires_grad)


def final_logits(logits, bias=None, logit_scale=1, softcap=None, **_):
    z = (logits if bias is None else logits + bias) * logit_scale
    return softcap * torch.tanh(z / softcap) if softcap else z


def reference(logits, labels, **options):
    """The formulas of docs/losses.md, with PyTorch's own cross-entropy."""
    z, get = final_logits(logits, **options), options.get
    labels, ignore = labels.cpu().long(), get("ignore_index", -100)
    token_weight, class_weight = exact(get("token_weight")), exact(get("class_weight"))
    token_weight = torch.ones(labels.shape) if token_weight is None else token_weight
    if get("shift"):
        labels = functional.pad(labels[..., 1:], (0, 1), value=ignore)
        token_weight = functional.pad(token_weight[..., 1:], (0, 1))
    counts = labels != ignore
    entropy = token_weight * functional.cross_entropy(
        z.flatten(0, -2),
        labels.flatten(),
        class_weight,
        reduction="none",
        ignore_index=ignore,
        label_smoothing=get("label_smoothing", 0),
    ).view_as(labels)
    z_term = token_weight * counts * get("z_loss", 0) * z.logsumexp(-1) ** 2
    if get("reduction") == "none":
        return entropy + z_term
    items = weights = 1 if get("reduction") == "sum" else float(get("n_items", counts.sum()))
    if class_weight is not None and not {"reduction", "n_items"} & options.keys():
        weights = class_weight[labels[counts]].sum()
    return entropy.sum() / weights + z_term.sum() / items


def options_named(name, labels, dtype):
    def random(*shape):
        return (torch.rand(shape) + 0.5).to(labels.device)

    each = {
        "default": {},
        "sum": {"reduction": "sum"},
        "none": {"reduction": "none"},
        "ignore_index": {"ignore_index": 5},
        "shift": {"shift": True},
        "n_items": {"n_items": 250},
        "n_items as a tensor": {"n_items": torch.tensor(250)},
        "label_smoothing": {"label_smoothing": 0.1},
        "class_weight": {"class_weight": random(VOCABULARY)},
        "token_weight": {"token_weight": random(*labels.shape).to(dtype)},
        "z_loss": {"z_loss": 0.01},
        "logit_scale": {"logit_scale": 0.7},
        "softcap": {"softcap": 2.0},
        "bias": {"bias": random(VOCABULARY).to(dtype).requires_grad_()},
        "loss_scale": {"loss_scale": 128},
        "loss_scale as a tensor": {"loss_scale": torch.tensor(128.0)},
        "counted_rows": {"counted_rows": 110},
        "workspace_bytes": {"workspace_bytes": 100_000},
        "row_pass": {"path": "row_pass"},
        "epilogue": {"path": "epilogue"},
    }
    apart = "sum", "none", "ignore_index", "epilogue", "n_items", "loss_scale as a tensor"
    together = {k: v for one, some in each.items() if one not in apart for k, v in some.items()}
    return {**each, "together": together}[name] if name else [*each, "together"]


OPTIONS = options_named("", torch.zeros(1), torch.float32)


def compare(loss, hidden, weight, labels, options, dtype=None):
    """`weight` is None for given logits. The upstream gradient is not 1, and differs by token."""
    tolerance = TOLERANCE[dtype or hidden.dtype]
    ours = [hidden, weight, options.get("bias")]
    theirs = [exact(x) for x in ours]
    got = loss(*(x for x in ours[:2] if x is not None), labels, **options)
    logits = theirs[0] if weight is None else theirs[0] @ theirs[1].T
    want = reference(logits, labels, **{**options, "bias": theirs[2]})
    if loss is token_log_probs:
        want = -reference(logits, labels, **{**options, "bias": theirs[2], "reduction": "none"})
    assert got.dtype == torch.float32
    assert error(got, want) < tolerance
    upstream = 100 * (torch.rand(want.shape) + 0.5)  # large enough for f16's range
    got.backward(upstream.to(got.device))
    want.backward(upstream.double() * float(options.get("loss_scale", 1)))
    for x, wanted in zip(ours, theirs, strict=True):
        if x is not None and x.requires_grad:
            assert (x.grad.dtype, x.grad.device) == (x.dtype, x.device)
            assert error(x.grad, wanted.grad) < tolerance
    return got


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("head", ["trained", "frozen", "applied"])
def test_each_option(head, name, dtype, device):
    hidden, weight, labels = batch(dtype, device)
    options = options_named(name, labels, dtype)
    labels[labels == -100] = options.get("ignore_index", -100)
    if name == "epilogue" and (head == "applied" or dtype == torch.float16):
        with pytest.raises(ValueError, match="epilogue path"):
            if head == "applied":
                cross_entropy(hidden @ weight.T, labels, **options)
            else:
                linear_cross_entropy(hidden, weight, labels, **options)
    elif head == "applied":
        logits = (hidden @ weight.T).detach().requires_grad_()
        before = logits.clone()
        compare(cross_entropy, logits, None, labels, options)
        assert torch.equal(logits, before)
    else:
        weight.requires_grad_(head == "trained")
        compare(linear_cross_entropy, hidden, weight, labels, options)


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("name", ["default", "shift", "logit_scale", "softcap", "bias"])
@pytest.mark.parametrize("trained", [True, False])
def test_log_probabilities(trained, name, dtype, device):
    hidden, weight, labels = batch(dtype, device)
    options = options_named(name, labels, dtype)
    compare(token_log_probs, hidden, weight.requires_grad_(trained), labels.int(), options)


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("name", ["default", "none", "z_loss", "logit_scale", "shift"])
@pytest.mark.parametrize("tokens", [1, 7, 500])
@pytest.mark.parametrize("trained", [True, False])
def test_vocabulary_slabs_logits_inside_dw_and_several_chunks(trained, tokens, name, dtype, device):
    hidden, weight, labels = batch(dtype, device, tokens + (name == "shift"), 9001, 72)
    options = options_named(name, labels, dtype)
    if dtype == torch.float16 and name != "none":
        options["loss_scale"] = 16  # as a GradScaler would, for a mean over so many classes
    compare(linear_cross_entropy, hidden, weight.requires_grad_(trained), labels, options)


@on_each_device
def test_huge_logits_do_not_overflow_a_slab(device):
    hidden, weight, labels = batch(device=device, vocabulary=9001)
    compare(linear_cross_entropy, hidden, 30 * weight.detach(), labels, {})


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("loss", [cross_entropy, linear_cross_entropy, token_log_probs])
def test_the_other_outputs(loss, dtype, device):
    hidden, weight, labels = batch(dtype, device)
    options = {"softcap": 9.0, "bias": torch.zeros(VOCABULARY).index_fill(0, torch.tensor(3), -1e9)}
    logits = (hidden @ weight.T).detach()
    labels[:, -9:] = logits[:, -9:, 4:].argmax(-1) + 4
    inputs = [logits] if loss is cross_entropy else [hidden, weight]
    out = loss(*inputs, labels, lse=True, argmax=True, accuracy=True, entropy=True, **options)
    z = final_logits(exact(logits), **options)
    assert error(out.loss, loss(*inputs, labels, **options)) < 1e-6
    assert error(out.lse, z.logsumexp(-1)) < TOLERANCE[dtype]
    assert (
        error(out.entropy, torch.distributions.Categorical(logits=z).entropy()) < TOLERANCE[dtype]
    )
    assert error(z.gather(-1, out.argmax.cpu()[..., None])[..., 0], z.amax(-1)) < TOLERANCE[dtype]
    right = (out.argmax == labels).sum() / (labels != -100).sum()
    assert right > 0.2
    assert error(out.accuracy, right) < 1e-6
    assert not any(x.requires_grad for x in out[1:])
    only = loss(*inputs, labels, entropy=True, **options)
    assert only[1:4] == (None, None, None)
    assert torch.equal(only.entropy, out.entropy)


def test_a_masked_logit_adds_no_entropy():
    logits = torch.tensor([[0, -torch.inf, 0]])
    entropy = cross_entropy(logits, torch.tensor([0]), entropy=True).entropy
    assert error(entropy, torch.tensor([2.0]).log()) < 1e-6


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_multiplies_in_its_type_and_returns_float32_gradients(compiled, dtype, device):
    hidden, weight, labels = batch(device=device)
    torch.compiler.reset()
    loss = torch.compile(linear_cross_entropy, fullgraph=True, disable=not compiled)

    def under_autocast(*inputs):
        with torch.autocast(torch.device(device).type, dtype):
            return loss(*inputs)

    got = compare(under_autocast, hidden, weight, labels, {}, dtype)
    assert got == linear_cross_entropy(hidden.to(dtype), weight.to(dtype), labels)
    assert not torch.equal(weight.grad, weight.grad.to(dtype).float())


@on_each_device
def test_a_grad_scaler_reaches_f16_gradients_before_they_underflow(device):
    hidden, weight, labels = batch(torch.float16, device)
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=2.0**24)
    scaler.scale(linear_cross_entropy(hidden, weight, labels, n_items=2**24)).backward()
    want = exact(hidden)
    reference(want @ exact(weight).T, labels, reduction="sum").backward()
    assert error(hidden.grad, want.grad) < TOLERANCE[torch.float16]


@on_each_device
@pytest.mark.parametrize(
    ("name", "dtype", "head"),
    [
        ("default", torch.bfloat16, "trained"),
        ("together", torch.float32, "trained"),
        ("default", torch.float16, "trained"),
        ("none", torch.float32, "trained"),
        ("none", torch.bfloat16, "frozen"),
        ("together", torch.float32, "applied"),
    ],
)
def test_compiled_as_one_graph(name, dtype, head, device):
    hidden, weight, labels = batch(dtype, device)
    weight.requires_grad_(head == "trained")
    options = options_named(name, labels, dtype)
    torch.compiler.reset()
    if head == "applied":
        hidden, weight = (hidden @ weight.T).detach().requires_grad_(), None
    loss = cross_entropy if head == "applied" else linear_cross_entropy
    compare(torch.compile(loss, fullgraph=True), hidden, weight, labels, options)


def test_one_compiled_graph_serves_all_lengths_and_token_counts():
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True)
    def both(hidden, weight, labels, items):
        out = token_log_probs(hidden, weight.detach(), labels, lse=True)
        return linear_cross_entropy(hidden, weight, labels, n_items=items) + out.loss.sum()

    for tokens in (12, 20, 31):
        hidden, weight, labels = batch(tokens=tokens)
        with torch.compiler.set_stance("default" if tokens == 12 else "fail_on_recompile"):
            got = both(
                hidden.detach().contiguous().requires_grad_(), weight, labels.clone(), tokens * 9
            )
        total = reference(exact(hidden) @ exact(weight).T, labels, reduction="sum")
        assert error(got, total / (tokens * 9) - total) < 1e-5
        got.backward()


@on_each_device
def test_a_second_backward_pass_adds_the_same_gradient(device):
    hidden, weight, labels = batch(device=device)
    loss = 3 * linear_cross_entropy(hidden, weight, labels)
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward()
    assert error(weight.grad, 2 * once) < 1e-6
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), hidden, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(
            linear_cross_entropy, *inputs, use_reentrant=reentrant
        )

    compare(checkpointed, *batch(), {})


def test_accumulate_into_grad_adds_in_place_and_checks_its_promises():
    hidden, weight, labels = batch()
    linear_cross_entropy(hidden, weight, labels, accumulate_into_grad=True).backward()
    once = weight.grad.clone()
    loss = linear_cross_entropy(hidden, weight, labels, accumulate_into_grad=True)
    assert error(weight.grad, 2 * once) < 1e-6
    loss.backward()
    assert error(weight.grad, 2 * once) < 1e-6
    with pytest.raises(RuntimeError, match="must not be scaled"):
        (2 * linear_cross_entropy(hidden, weight, labels, accumulate_into_grad=True)).backward()
    loss = linear_cross_entropy(hidden, weight, labels, accumulate_into_grad=True)
    weight.grad.zero_()
    with pytest.raises(RuntimeError, match="call zero_grad before the loss"):
        loss.backward()


@on_each_device
@pytest.mark.parametrize("tokens", [0, 7])
@pytest.mark.parametrize("trained", [True, False])
def test_without_a_counted_label_all_is_zero(trained, tokens, device):
    hidden, weight, labels = batch(device=device, tokens=tokens, vocabulary=9001)
    loss = linear_cross_entropy(hidden, weight.requires_grad_(trained), labels.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any()
    assert not trained or not weight.grad.any()


def test_bad_input_is_named_and_the_next_call_works():
    hidden, weight, labels = batch()
    good = {"hidden": hidden, "weight": weight, "labels": labels}
    before = linear_cross_entropy(**good)
    for words, change in {
        "label 1001 at row 0 is outside": {"labels": torch.full_like(labels, 1001)},
        r"labels need \[3, 40\]": {"labels": labels[:, 1:]},
        "labels has elements of float32": {"labels": labels.float()},
        "labels is a list": {"labels": [1]},
        "do not fit a weight": {"weight": weight.T},
        "cast one of them": {"weight": weight.bfloat16()},
        "hidden has elements of float64": {"hidden": hidden.double(), "weight": weight.double()},
        "reduction is mean, sum or none": {"reduction": "batchmean"},
        "unexpected keyword argument 'weights'": {"weights": None},
        "n_items -1 is negative": {"n_items": -1},
        "counted_rows is 3": {"counted_rows": 3},
        "token_weight gets no gradient": {"token_weight": hidden[..., 0]},
    }.items():
        with pytest.raises((ValueError, TypeError), match=words):
            linear_cross_entropy(**good | change)
        assert linear_cross_entropy(**good) == before
    with pytest.raises(ValueError, match="takes no reduction"):
        token_log_probs(**good, label_smoothing=0.1)


def test_the_loss_runs_on_the_heads_device():
    """The meta device has no data to bring back, but it is a second device on every machine."""
    hidden, weight, labels = batch()
    options = options_named("together", labels, torch.float32)
    assert linear_cross_entropy(hidden, weight.to("meta"), labels, **options).is_meta


@needs_gpu
@pytest.mark.parametrize("head", ["cpu", *GPUS])
@pytest.mark.parametrize("states", ["cpu", *GPUS])
@pytest.mark.parametrize("rest", ["cpu", *GPUS])
def test_operands_come_from_any_device_and_gradients_return(rest, states, head):
    hidden, weight, labels = batch(device=rest)
    options = options_named("together", labels, torch.float32)
    options["n_items"] = options["n_items"].to(rest)
    hidden, weight = (
        x.detach().to(on).requires_grad_() for x, on in ((hidden, states), (weight, head))
    )
    current = torch.cuda.current_device()
    assert compare(linear_cross_entropy, hidden, weight, labels, options).device == weight.device
    assert torch.cuda.current_device() == current


@needs_gpu
def test_gpu_work_is_on_the_current_stream_and_the_host_does_not_wait():
    hidden, weight, labels = batch(device=GPUS[-1])
    want = linear_cross_entropy(hidden, weight, labels)
    late = torch.zeros_like(weight)
    stream = torch.cuda.Stream(weight.device)
    with torch.cuda.stream(stream):
        linear_cross_entropy(hidden, weight, labels)  # the allocator now has blocks for this stream
        torch.cuda.synchronize(weight.device)
        torch.cuda._sleep(2_000_000_000)
        got = linear_cross_entropy(hidden, late.copy_(weight.detach()), labels)
        assert not stream.query()
        assert got == want


@needs_gpu
def test_a_bad_label_on_a_gpu_gives_nan_and_the_next_call_says_why():
    hidden, weight, labels = batch(device=GPUS[-1])
    assert linear_cross_entropy(hidden, weight, torch.full_like(labels, 1001)).isnan()
    with pytest.raises(ValueError, match="label 1001 .* in an earlier call"):
        linear_cross_entropy(hidden, weight, labels)
    assert linear_cross_entropy(hidden, weight, labels).isfinite()


def test_no_thread_setting_changes():
    pytest.importorskip("threadpoolctl")
    script = """if True:
        import os, numpy, threadpoolctl, torch
        def settings():
            pools = {x["filepath"]: x["num_threads"] for x in threadpoolctl.threadpool_info()}
            return pools | {"torch": torch.__config__.parallel_info(), "variables": {**os.environ}}
        torch.set_num_threads(3)
        before = settings()
        import berth.torch
        imported = settings()
        assert all(imported[name] == value for name, value in before.items()), (before, imported)
        for dtype in torch.float32, torch.bfloat16:
            x = torch.ones(300, 300, dtype=dtype)
            berth.torch.linear_cross_entropy(x, x, torch.arange(300))
        assert settings() == imported, (imported, settings())
    """
    package = Path(berth.__file__).parent
    subprocess.run([sys.executable, "-B", "-c", script], cwd=package.parent, check=True)
