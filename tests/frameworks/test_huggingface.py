from functools import partial

import peft
import pytest
import torch
import transformers as hf

import sgd_dynamics as sgd
from sgd_dynamics import huggingface
from sgd_dynamics.callbacks import HessianEigenvalues
from sgd_dynamics.huggingface import SamplerMixin
from tests.frameworks.alarms import false_alarms
from tests.tracker.training import board, board_steps, steps

TOKENS = torch.randint(1, 11, (12, 5), generator=torch.Generator().manual_seed(0))
# One pass over the 12 examples, where "auto" would draw the dropout masks hundreds of times.
DynamicsCallback = partial(huggingface.DynamicsCallback, examples=None)
SIZES = {"vocab_size": 11, "initializer_range": 0.5}


class ShufflingTrainer(SamplerMixin, hf.Trainer):
    pass


def gpt():
    torch.manual_seed(0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=5, **ends, **SIZES)
    return hf.GPT2LMHeadModel(config)


def bert(head, **options):
    widths = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 5}
    config = hf.BertConfig(num_hidden_layers=1, num_attention_heads=1, **widths, **SIZES, **options)
    return getattr(hf, f"BertFor{head}")(config)


def t5():
    sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1, "vocab_size": 11}
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))


def trainer_for(model, folder, *callbacks, columns=None, kind=hf.Trainer, extra=None, **options):
    columns = {"input_ids": TOKENS, **(columns or {"labels": TOKENS})}
    data = [{key: column[i] for key, column in columns.items()} for i in range(len(TOKENS))]
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no"}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    args = hf.TrainingArguments(folder, learning_rate=0.01, **{**defaults, **quiet, **options})
    return kind(model, args, train_dataset=data, callbacks=list(callbacks), **(extra or {}))


MASKED = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
SPANS = {"start_positions": TOKENS[:, 0] % 5, "end_positions": TOKENS[:, 1] % 7}
# GPT-2 predicts 4 of the 5 labels that the trainer counts.
SHORT_COUNT = ["A step descends 0.8 times the loss, and the criteria allow for it."]
HEADS = {
    "causal": (gpt, {"labels": MASKED}),
    "masked": (lambda: bert("MaskedLM"), {"labels": MASKED}),
    "encoder-decoder": (t5, {"labels": MASKED}),
    "classes": (lambda: bert("SequenceClassification"), {"labels": TOKENS[:, 0] % 2}),
    "regression": (
        lambda: bert("SequenceClassification", num_labels=1),
        {"labels": TOKENS[:, 0] / 5},
    ),
    "multi-label": (lambda: bert("SequenceClassification"), {"labels": TOKENS[:, :2] % 2.0}),
    "tokens": (lambda: bert("TokenClassification", num_labels=11), {"labels": MASKED}),
    "spans": (lambda: bert("QuestionAnswering"), SPANS),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_loss_of_each_head_is_the_models_own(head, device, tmp_path):
    (build, columns), callback = HEADS[head], DynamicsCallback(callbacks=[], dropout=False)
    model = build()
    options = {
        "per_device_train_batch_size": 12,
        "columns": columns,
        "max_steps": 1,
        "use_cpu": device == "cpu",
    }
    trainer_for(model, tmp_path, callback, **options).train()
    expected = model.cpu().eval()(input_ids=TOKENS, **columns).loss.item()
    assert false_alarms(callback.tracker) == (SHORT_COUNT if head == "causal" else [])
    assert callback.tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("head", ["causal", "masked", "classes", "spans"])
def test_the_measured_gradient_is_that_of_an_accumulated_step(head, tmp_path):
    torch.manual_seed(0)
    build, columns = HEADS[head]
    columns = {"labels": TOKENS} if head in ("causal", "masked") else columns
    model = build()

    def step_length(now):
        scale = 1 if now.update.scale is None else now.update.scale
        return {"step length": (2 / now.update.threshold * scale**2 * now.gradient).norm()}

    callback = DynamicsCallback(callbacks=[step_length])
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    options = {"gradient_accumulation_steps": 3, "optim": "sgd", "max_grad_norm": 0}
    trainer_for(model, tmp_path, callback, columns=columns, **options).train()
    moved = (torch.nn.utils.parameters_to_vector(model.parameters()) - before).norm().item()
    assert callback.tracker.records[0]["step length"] == pytest.approx(moved, rel=1e-3)


def test_prompt_tuning_is_measured_on_the_models_own_loss(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, short = peft.get_peft_model(gpt(), config), TOKENS[:, :3]
    callback = DynamicsCallback(callbacks=[], dropout=False)
    columns = {"input_ids": short, "labels": short}
    trainer_for(model, tmp_path, callback, columns=columns).train()
    expected = model.eval()(**columns).loss.item()
    assert callback.tracker.records[-1]["probe/loss"] == pytest.approx(expected, rel=1e-5)


def test_values_reach_the_trainers_loggers_and_leave_its_own_log_alone(tmp_path):
    callback = DynamicsCallback(every=2, callbacks=[])
    options = {"report_to": ["tensorboard"], "logging_strategy": "steps", "logging_steps": 1}
    trainer = trainer_for(gpt(), tmp_path, callback, **options)
    trainer.train()
    (folder,) = (tmp_path / "runs").iterdir()
    events = board(folder)["train/dynamics/probe/loss"]
    logged = [event.step for event in events], [event.tensor_proto.float_val[0] for event in events]
    assert logged == ([0, 2, 3], pytest.approx(callback.tracker.run.series("probe/loss")[1]))
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [1, 2, 3]


def test_a_samplers_options_are_kept(tmp_path):
    sampler = sgd.ShuffleBuffer(12, buffer=3, seed=2)
    trainer = trainer_for(gpt(), tmp_path, kind=ShufflingTrainer, extra={"sampler": sampler})
    seen = torch.cat([batch["input_ids"] for batch in trainer.get_train_dataloader()])
    assert seen.equal(TOKENS[sampler.order(0)])


def test_a_sampler_that_a_stream_cannot_take_is_refused(tmp_path):
    trainer = trainer_for(gpt(), tmp_path, kind=ShufflingTrainer)
    trainer.train_dataset = torch.utils.data.ChainDataset([])
    with pytest.raises(ValueError, match="leave out the mixin"):
        trainer.get_train_dataloader()


def test_the_steps_own_batches_are_probed_or_their_loss_is_told(monkeypatch, tmp_path):
    def attempt(name):
        callback = DynamicsCallback(every=2, callbacks=[sgd.callbacks.StepProbe()])
        trainer_for(gpt(), tmp_path / name, callback).train()
        return "update/batch_ratio" in callback.tracker.records[1]

    assert attempt("found")
    monkeypatch.setattr("sgd_dynamics.huggingface._BATCHES", "renamed")
    with pytest.warns(RuntimeWarning, match="does not show a step's batches"):
        assert not attempt("lost")


@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_clipping_is_mentioned_only_where_it_acts(limit, tmp_path):
    callback = DynamicsCallback(callbacks=[])
    trainer_for(gpt(), tmp_path, callback, max_grad_norm=limit).train()
    assert ("clip" in str(callback.tracker.summary())) == (limit < 1)


def test_a_retry_with_smaller_batches_gets_a_folder_of_its_own(tmp_path):
    class Cramped(hf.Trainer):
        def training_step(self, model, inputs, count):
            if len(inputs["labels"]) > 3 and self.state.global_step == 2:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, count)

    callback = DynamicsCallback(callbacks=[])
    trainer_for(gpt(), tmp_path, callback, kind=Cramped, auto_find_batch_size=True).train()
    runs = [sgd.load_run(tmp_path / name) for name in ("dynamics", "dynamics-2")]
    ends = [(run.setting.batch_size, run.outcome) for run in runs]
    assert ends == [(4, "interrupted"), (3, "finished")]


def test_a_loss_function_that_needs_the_count_of_labels(tmp_path):
    def by_count(output, labels, num_items_in_batch):
        total = torch.nn.functional.cross_entropy(output.logits.mT, labels, reduction="sum")
        return total / num_items_in_batch

    callback, extra = DynamicsCallback(callbacks=[]), {"compute_loss_func": by_count}
    options = {"extra": extra, "gradient_accumulation_steps": 3, "max_grad_norm": 0}
    trainer_for(bert("MaskedLM"), tmp_path, callback, **options).train()
    assert steps(callback.tracker) == [0, 1] and not false_alarms(callback.tracker)


def test_training_is_untouched_and_the_trainer_fills_in_the_rest(tmp_path):
    callback, states = DynamicsCallback(every=3), []
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "bf16": True}
    options["max_grad_norm"] = 100
    for callbacks in ([callback], []):
        model = gpt()
        trainer_for(model, tmp_path, *callbacks, label_smoothing_factor=0.1, **options).train()
        states.append([model.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    run = sgd.load_run(tmp_path / "dynamics")
    assert run.records == callback.tracker.records and steps(run) == [0, 3, 4]
    assert run.series("lr")[1] == pytest.approx([0.01, 0.005, 0.0025])
    assert run.series("stability/threshold")[1] == pytest.approx([38 / 0.005, 38 / 0.0025])
    assert "n = 12, b = 8, k = 2, random-reshuffle; AdamW" in str(run.summary())
    assert false_alarms(callback.tracker) == SHORT_COUNT


def test_a_trainer_with_a_loss_of_its_own_is_noticed(tmp_path):
    class Doubling(hf.Trainer):
        def compute_loss(self, *args, **options):
            return 2 * super().compute_loss(*args, **options)

    def doubled(logits, labels):
        return 2 * torch.nn.functional.cross_entropy(logits.mT, labels)

    with pytest.raises(ValueError, match="the trainer's loss is"):
        trainer_for(gpt(), tmp_path, DynamicsCallback(), kind=Doubling).train()
    callback = DynamicsCallback(doubled, callbacks=[])
    trainer_for(gpt(), tmp_path, callback, kind=Doubling).train()
    assert steps(callback.tracker) == [0, 3]


@pytest.mark.parametrize("saved_at", [3, 4])
def test_our_sampler_sets_the_order_and_a_resumed_run_equals_an_unbroken_one(saved_at, tmp_path):
    def attempt(checkpoint=None):
        model, seen = gpt(), []
        callback = DynamicsCallback(every=4, callbacks=[HessianEigenvalues(k=1)])
        options = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1, "data_seed": 5}
        extra = {"sampler": sgd.FlipFlopRandomReshuffle}
        trainer = trainer_for(
            model, tmp_path, callback, kind=ShufflingTrainer, extra=extra, **options
        )
        step = trainer.training_step
        trainer.training_step = lambda m, x, n: seen.append(x["input_ids"]) or step(m, x, n)
        trainer.train(checkpoint)
        return model.state_dict(), torch.cat(seen), callback.tracker.records

    weights, order, records = attempt()
    sampler = sgd.FlipFlopRandomReshuffle(12, seed=5)
    assert order.equal(TOKENS[torch.cat([sampler.order(epoch) for epoch in range(3)])])
    resumed = attempt(str(tmp_path / f"checkpoint-{saved_at}"))
    torch.testing.assert_close(resumed[:2], (weights, order[4 * saved_at :]), rtol=0, atol=0)
    assert resumed[2] == records
    assert board_steps(tmp_path / "dynamics") == [0, 4, 8, 9]


def test_the_last_measurement_is_of_the_last_weights_not_the_best(tmp_path):
    losses = []
    for best in (False, True):
        callback = DynamicsCallback(callbacks=[])
        trainer = trainer_for(
            gpt(),
            tmp_path / str(best),
            callback,
            extra={"eval_dataset": [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]},
            num_train_epochs=2,
            save_strategy="epoch",
            eval_strategy="epoch",
            load_best_model_at_end=best,
            metric_for_best_model="loss",
            greater_is_better=True,
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-3")
        losses.append(callback.tracker.run.series("probe/loss"))
    assert losses[0] == losses[1] and losses[0][0] == [0, 6]
