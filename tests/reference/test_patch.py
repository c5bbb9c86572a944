"""berth.torch.patch against the same models unpatched, alone and in TRL's trainers."""

import copy
import inspect
import pickle
from pathlib import Path

import berth.torch
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode

FIXTURES = Path(__file__).parents[1] / "fixtures/models"
VOCABULARY = 211  # no other size of the models
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "gpt2": {},
    "phi": {},  # its head has a bias
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},  # which divides
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def small_model(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


def batch():
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.index_fill(1, torch.tensor([0, 1, 5]), -100)}


class Watch(TorchDispatchMode):
    """Counts berth's calls, and the tensors that look like logits."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.calls, self.logits = vocabulary, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.calls += function is torch.ops.berth.loss.default
        if isinstance(out, torch.Tensor) and out.ndim > 1:
            self.logits += out.shape[-1] == self.vocabulary
        return out


def assert_same_step(patched, plain, **inputs):
    with Watch(patched.get_output_embeddings().out_features) as watch:
        got = patched(**inputs)
    assert (watch.calls, watch.logits, got.logits) == (1, 0, None)
    want = plain(**inputs)
    torch.testing.assert_close(got.loss, want.loss)
    got.loss.backward()
    want.loss.backward()
    for ours, theirs in zip(patched.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients_are_the_models_own(kind):
    assert_same_step(berth.torch.patch(small_model(kind)), small_model(kind), **batch())


@pytest.mark.parametrize(
    "name", ["gemma3-wrapped", "gemma4-e", "gpt-oss-full", "ministral3", "qwen3.5", "qwen3.5-moe"]
)
def test_multimodal_checkpoints_and_the_newer_families(name):
    config = transformers.AutoConfig.from_pretrained(FIXTURES / name)

    def make():
        torch.manual_seed(0)
        auto = "CausalLM" if config.get_text_config() is config else "ImageTextToText"
        model = getattr(transformers, f"AutoModelFor{auto}").from_config(
            config, dtype=torch.float32
        )
        return model.eval()

    assert_same_step(berth.torch.patch(make()), make(), **batch())


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": torch.tensor(31)},
        {"num_items_in_batch": 31},
        {"shift_labels": batch()["labels"].flip(1)},
        {"ignore_index": 7, "labels": batch()["labels"].clamp(min=7)},
    ],
)
def test_the_arguments_of_the_loss(more):
    assert_same_step(berth.torch.patch(small_model()), small_model(), **batch() | more)


def test_all_else_about_the_model_stays(tmp_path):
    plain, model = small_model(), berth.torch.patch(berth.torch.patch(small_model()))
    tokens = batch()["input_ids"]
    loss = model(**batch()).loss
    assert model(**batch(), return_dict=False)[0] == loss
    assert torch.equal(model(tokens).logits, plain(tokens).logits)
    assert torch.equal(*(x.generate(tokens, max_new_tokens=4) for x in (model, plain)))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(**batch()).loss, loss)
    with pytest.raises(ValueError, match="label 211"):
        model(tokens, labels=torch.full_like(tokens, VOCABULARY))
    assert torch.equal(model(tokens).logits, plain(tokens).logits)
    assert berth.torch.patch(pickle.loads(pickle.dumps(model)))(**batch()).logits is None
    twin = copy.deepcopy(model)
    model.model.norm.weight.data.zero_()
    assert_same_step(twin, plain, **batch())


def test_after_the_vocabulary_is_resized():
    models = (
        berth.torch.patch(small_model("qwen3", vocab_size=200)),
        small_model("qwen3", vocab_size=200),
    )
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY)
    assert_same_step(*models, **batch())


@pytest.mark.parametrize("first", [True, False])
def test_before_or_after_peft_with_a_trained_head(first):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config)

    base, patch = small_model("qwen3"), berth.torch.patch
    model = adapted(patch(base)) if first else patch(adapted(base))
    assert_same_step(model, adapted(small_model("qwen3")), **batch())


def test_compiled_as_one_graph_under_autocast():
    model, plain = berth.torch.patch(small_model("gemma2")), small_model("gemma2")
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(**batch(), use_cache=False)
        want = plain(**batch())
    assert got.logits is None
    (got.loss + want.loss).backward()
    torch.testing.assert_close(got.loss, want.loss, rtol=2**-7, atol=0)
    ours, theirs = (x.lm_head.weight.grad for x in (model, plain))
    assert (ours - theirs).norm() < 2**-6 * theirs.norm()  # both round to bf16
    assert model(batch()["input_ids"]).logits.shape == (2, 9, VOCABULARY)


def with_changed_logits(change):
    class Changed(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **_):
            logits = change(self.lm_head(self.model(input_ids).last_hidden_state))
            loss = self.loss_function(logits, labels, VOCABULARY)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    return Changed(small_model().config)


def with_own_loss():
    model = small_model()
    model.loss_function = lambda logits, **_: logits.mean()
    return model


def with_adapter_on_head():
    return peft.get_peft_model(small_model("qwen3"), peft.LoraConfig(target_modules=["lm_head"]))


def of_class(name, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    return getattr(transformers, name)(config)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.nn.Linear(2, 2), "Linear is not a model of transformers"),
        (lambda: of_class("LlamaForSequenceClassification", "llama"), "no language-model head"),
        (lambda: of_class("BertForMaskedLM", "bert"), "another loss"),
        (lambda: of_class("T5ForConditionalGeneration", "t5"), "encoder-decoder"),
        (
            lambda: of_class("BambaForCausalLM", "bamba", mamba_n_heads=2, z_loss_coefficient=0.1),
            "another term",
        ),
        (lambda: with_changed_logits(lambda z: z.clamp(-5, 5)), "does more to its logits"),
        (lambda: with_changed_logits(lambda z: z[..., :200]), "other logits"),
        (with_own_loss, "another loss"),
        (with_adapter_on_head, "not a plain Linear"),
    ],
)
def test_what_it_does_not_understand_is_refused(make, words):
    model = make()
    with pytest.raises(ValueError, match=words):
        berth.torch.patch(model)
    assert not any({"forward", "_berth_patch"} & vars(x).keys() for x in model.modules())


def test_a_scale_and_a_softcap_that_no_config_names_are_found():
    def make():
        return with_changed_logits(lambda z: 3 * torch.tanh(z / 7))

    assert_same_step(berth.torch.patch(make()), make(), **batch())


def test_an_adapter_that_comes_to_the_head_later_is_refused():
    model = berth.torch.patch(small_model("qwen3"))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="not a plain Linear"):
        model(**batch())


def training_log(trainer, vocabulary, calls):
    with Watch(vocabulary) as watch:
        trainer.train()
    assert watch.calls >= calls if calls else watch.calls == 0
    return [line for line in trainer.state.log_history if "loss" in line]


def assert_same_logs(got, want, names):
    assert len(got) == len(want) == 3
    for ours, theirs in zip(got, want, strict=True):
        for name in names:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4), name
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


STEPS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "learning_rate": 1e-4,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
}


@pytest.mark.parametrize("lora", [False, True])
def test_sft_trainer_logs_the_same_with_berths_loss(lora, smollm, tmp_path):
    rows = [
        {"prompt": f"Where does ship {n} lie?", "completion": " At berth" + f" {n}," * (1 + n % 5)}
        for n in range(12)
    ]

    def log(patched):
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
        transformers.set_seed(0)
        trainer = trl.SFTTrainer(
            berth.torch.patch(model) if patched else model,
            trl.SFTConfig(tmp_path, **STEPS),
            train_dataset=Dataset.from_list(rows),
            peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        )
        return training_log(trainer, model.config.vocab_size, 6 * patched)

    assert_same_logs(log(True), log(False), ["loss", "entropy", "mean_token_accuracy"])


def test_trainer_logs_the_same_with_berths_loss(tmp_path):
    tokens = torch.randint(3, VOCABULARY, (12, 9)).tolist()
    rows = [{"input_ids": x, "labels": [-100] * (n % 7) + x[n % 7 :]} for n, x in enumerate(tokens)]

    def log(patched):
        model = berth.torch.patch(small_model("gemma2")) if patched else small_model("gemma2")
        arguments = transformers.TrainingArguments(tmp_path, **STEPS)
        trainer = transformers.Trainer(model, arguments, train_dataset=Dataset.from_list(rows))
        lines = training_log(trainer, VOCABULARY, 6 * patched)
        return lines, trainer.evaluate(Dataset.from_list(rows))["eval_loss"]

    (got, got_eval), (want, want_eval) = log(True), log(False)
    assert_same_logs(got, want, ["loss"])
    assert got_eval == pytest.approx(want_eval, abs=1e-4)


def test_trls_head_with_a_temperature_and_an_entropy_bonus():
    """As GRPOTrainer uses it."""
    models = copy.deepcopy(berth.torch.patch(small_model("gemma2"))), small_model("gemma2")
    outputs = []
    for model, calls in zip(models, (1, 0), strict=True):
        trl.trainer.utils.add_fused_lm_head(model, 0.7, outputs=("log_probs", "entropy"))
        with Watch() as watch:
            outputs.append(out := model(**batch(), fused_lm_head=True))
        assert watch.calls == calls
        (out.log_probs.sum() + out.entropy.sum()).backward()
    torch.testing.assert_close(*(dict(out) for out in outputs))
    torch.testing.assert_close(
        *([x.grad for x in model.parameters()] for model in models), rtol=1e-4, atol=1e-4
    )
